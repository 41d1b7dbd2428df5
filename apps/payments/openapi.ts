import swagger from '@fastify/swagger'
import swaggerUi from '@fastify/swagger-ui'
import type { FastifyInstance, FastifySchema } from 'fastify'
import { z } from 'zod'
import { answerToRetry, created, rejected } from './answers.js'
import { GUIDE } from './guide.js'
import { isPayin, type Payment, type PaymentType } from './tables.js'
import { paymentView, viewOf } from './views.js'

export interface Description {
  readonly operationId: string
  readonly summary: string
}

/** The groups of routes, and how each authenticates. */
const SIGNED = [{ partner: [], timestamp: [], nonce: [], signature: [] }]
const SECURITY = { Transactions: SIGNED, Webhook: SIGNED, Charges: [{ bearer: [] }] }

const problem = z
  .object({
    code: z.string(),
    message: z.string().optional(),
    detail: z.string().optional(),
    field: z.string().optional(),
    data: paymentView.optional(),
  })
  .meta({ example: { code: 'A_STABLE_CODE', message: 'What happened, and what to do.' } })

/** The bodies that the API sends, by their names in the document. */
const SCHEMAS = {
  Payment: paymentView,
  TransactionResponse: z.object({ message: z.string().optional(), data: paymentView }),
  PaymentPage: z.object({
    data: z.array(paymentView),
    next: z.string().optional().describe('Send it as `after` for older ones.'),
  }),
  BalanceResponse: z.object({
    data: z.object({ available: z.int(), held: z.int() }).meta({ example: { available: 950_000, held: 50_000 } }),
  }),
  WebhookResponse: z.object({ data: z.object({ url: z.string(), secret: z.string() }) }),
  WebhookEvent: z.object({ type: z.enum(['transaction.completed', 'transaction.failed']), data: paymentView }),
  Problem: problem,
  DeclinedCharge: paymentView.extend({ code: z.string(), message: z.string() }),
}
type SchemaName = keyof typeof SCHEMAS

const JSON_SCHEMA = { io: 'input', target: 'openapi-3.0' } as const

/** The page may load nothing from anywhere else. */
const PAGE_POLICY = "default-src 'self'; img-src 'self' data:; style-src 'self' 'unsafe-inline'; frame-ancestors 'none'"

/** The page's own style shows code as it does a highlighted word, and is too wide for a phone. */
const PAGE_STYLE = `
.swagger-ui .info .renderedMarkdown pre { padding: 12px; overflow-x: auto; background: #f0f0f0; white-space: pre }
.swagger-ui .info .renderedMarkdown pre code { padding: 0; background: none; color: inherit; font-weight: 400; white-space: pre }
.swagger-ui .info .renderedMarkdown p { word-break: normal; overflow-wrap: anywhere }
@media (max-width: 640px) {
  .swagger-ui .wrapper { padding: 0 8px }
  .swagger-ui .opblock-tag, .swagger-ui .opblock-summary-path-description-wrapper { flex-wrap: wrap }
  .swagger-ui .responses-inner, .swagger-ui .table-container, .swagger-ui .model-container { overflow-x: auto }
}`

const jsonSchema = (schema: z.ZodType): object => z.toJSONSchema(schema, JSON_SCHEMA)

/** A query has no examples, because the page would fill in each filter with its own. */
export function queryOf(schema: z.ZodType): object {
  return z.toJSONSchema(schema, { ...JSON_SCHEMA, override: ({ jsonSchema }) => delete jsonSchema.example })
}

/** Serves `/openapi.json` and `/docs/`. The schemas only describe: bodies are checked in the handlers, after the key. */
export async function addOpenApi(app: FastifyInstance): Promise<void> {
  app.setValidatorCompiler(() => () => true)
  app.setSerializerCompiler(() => JSON.stringify)

  const registry = z.registry<{ id: string }>()
  for (const [id, schema] of Object.entries(SCHEMAS)) registry.add(schema, { id })
  const { schemas } = z.toJSONSchema(registry, { ...JSON_SCHEMA, uri: (id) => `${id}#` })
  for (const [$id, schema] of Object.entries(schemas)) app.addSchema({ ...schema, $id })

  const header = (name: string, description: string) => ({ type: 'apiKey', in: 'header', name, description }) as const
  await app.register(swagger, {
    refResolver: { buildLocalReference: ({ $id }) => `${$id}` },
    openapi: {
      info: {
        title: 'unavez payments API',
        version: '1',
        description: GUIDE,
      },
      tags: [
        { name: 'Transactions', description: 'Colombian pay-ins and payouts, in whole pesos. Requests are signed.' },
        { name: 'Charges', description: 'Card charges, in minor units. Requests carry your secret key.' },
        { name: 'Webhook', description: 'Each final status is sent to you as a WebhookEvent. Requests are signed.' },
      ],
      components: {
        securitySchemes: {
          bearer: { type: 'http', scheme: 'bearer' },
          partner: header('X-Partner-Id', 'Your id.'),
          timestamp: header('X-Timestamp', 'Unix seconds, within 5 minutes.'),
          nonce: header('X-Nonce', 'New for each attempt.'),
          signature: header('X-Signature', 'See "Signing a request", at the top of this page.'),
        },
      },
    },
  })
  await app.register(swaggerUi, {
    routePrefix: '/docs',
    staticCSP: PAGE_POLICY,
    theme: { title: 'unavez payments API', css: [{ filename: 'theme.css', content: PAGE_STYLE }] },
    uiConfig: { layout: 'BaseLayout' },
  })
  app.get('/openapi.json', { schema: { hide: true } }, () => app.swagger())
}

/** Gives a request's body a name in the document, and returns a reference to it. */
export function namedBody(app: FastifyInstance, name: string, schema: z.ZodType): object {
  app.addSchema({ ...jsonSchema(schema), $id: name })
  return { $ref: `${name}#` }
}

const answer = (description: string, name: SchemaName = 'Problem'): object => ({ description, $ref: `${name}#` })

/** A schema's own example is of one type of payment, so each route gives that of its own. */
function answerLike(description: string, name: SchemaName, example: unknown): object {
  return { description, content: { 'application/json': { schema: { $ref: `${name}#` }, example } } }
}

function sample(type: PaymentType): Payment {
  const isCharge = type === 'CHARGE'
  return {
    id: `${isCharge ? 'ch' : 'txn'}_5f0c2a9be1d34c7a8b6e0d41`,
    operation_id: '',
    partner_id: 'partner_3f9a1c7e5b2d',
    idempotency_key: 'my-key-1',
    type,
    status: isPayin({ type }) ? 'PENDING' : 'COMPLETED',
    amount: 50_000,
    currency: isCharge ? 'usd' : 'COP',
    external_id: 'order-1',
    reference: 'order-1',
    phone_number: type === 'PAYOUT' || type === 'PAYIN_PUSH' ? '3001234567' : null,
    breb_key: type.startsWith('BREB') || type === 'PAYIN_QR' ? '@ana' : null,
    created_at: Date.UTC(2026, 2, 1, 13),
    provider_id: null,
  }
}

const CHARGE = viewOf(sample('CHARGE'))

/** A route that moves no money. With no `found` schema it answers 204. */
export function describeRoute(tag: keyof typeof SECURITY, description: Description, found?: SchemaName): FastifySchema {
  const charges = found === 'PaymentPage' ? { data: [CHARGE] } : CHARGE
  const example = tag === 'Charges' ? charges : undefined
  const success = found
    ? { 200: answerLike('Success', found, example) }
    : { 204: { description: 'Done', type: 'null' } }
  const refusals = { 400: answer('A field is invalid.'), 401: answer('Not authenticated.'), 404: answer('Not found.') }
  return { ...description, tags: [tag], security: SECURITY[tag], response: { ...success, ...refusals } }
}

const REPLAYED = {
  'Idempotent-Replayed': { type: 'string', enum: ['true'], description: 'This is the result of an earlier attempt.' },
}
const PROVISIONAL = {
  'Idempotency-Status': { type: 'string', description: 'The outcome is not known yet. Retry with the same key.' },
}
const RETRY_AFTER = { 'Retry-After': { type: 'integer', description: 'Seconds to wait before a retry.' } }

/** A route that moves money. */
export function describePayment(
  app: FastifyInstance,
  description: Description,
  body: z.ZodType,
  type: PaymentType,
): FastifySchema {
  const isCharge = type === 'CHARGE'
  const payment = sample(type)
  const tag = isCharge ? 'Charges' : 'Transactions'
  const made = isCharge ? 'Payment' : 'TransactionResponse'
  const declined = rejected({ ...payment, status: 'FAILED' }).body
  const key = z
    .string()
    .regex(isCharge ? /^[ -~]{1,255}$/ : /^[\w:.-]{1,128}$/)
    .describe('One for each operation, the same on its retries.')
  const conflict = isCharge
    ? 'IDEMPOTENCY_CONFLICT: the key is taken, with nothing to return.'
    : 'IDEMPOTENCY_CONFLICT with a FAILED transaction in `data` is final: nothing was paid. With none, the key is taken and there is nothing to return.'
  return {
    ...description,
    tags: [tag],
    security: SECURITY[tag],
    headers: jsonSchema(z.object({ [isCharge ? 'Idempotency-Key' : 'X-Idempotency-Key']: key })),
    body: namedBody(app, `${description.operationId.replace(/^create/, '')}Request`, body),
    response: {
      200: {
        ...answerLike('The provider accepted an earlier attempt.', made, answerToRetry(payment).body),
        headers: REPLAYED,
      },
      201: {
        ...answerLike('The provider accepted.', made, created(payment).body),
        ...(isCharge && { headers: REPLAYED }),
      },
      400: answer('The key is missing or malformed, or a field is invalid.'),
      401: answer('Not authenticated.'),
      ...(isCharge && {
        402: { ...answerLike('Nothing was charged. This is final.', 'DeclinedCharge', declined), headers: REPLAYED },
      }),
      409: {
        ...answer(`IDEMPOTENCY_IN_FLIGHT: retry with the same key. ${conflict}`),
        headers: { ...REPLAYED, ...PROVISIONAL, ...RETRY_AFTER },
      },
      422: answer(`IDEMPOTENCY_KEY_REUSED${isCharge ? '' : ', INSUFFICIENT_FUNDS or PROVIDER_REJECTED'}.`),
      502: { ...answer('The provider failed and may have paid. Retry with the same key.'), headers: PROVISIONAL },
      503: { ...answer('This attempt had no effect. Retry with the same key.'), headers: RETRY_AFTER },
      504: {
        ...answer('The provider is out of reach and may have paid. Retry with the same key.'),
        headers: PROVISIONAL,
      },
    },
  }
}
