import swagger from '@fastify/swagger'
import type { FastifyInstance, FastifySchema } from 'fastify'
import { z } from 'zod'
import { paymentView } from './views.js'

const errorBody = z.object({
  code: z.string(),
  message: z.string().optional(),
  detail: z.string().optional(),
  field: z.string().optional(),
})
const SIGNED = [{ partner: [], timestamp: [], nonce: [], signature: [] }]
const BEARER = [{ bearer: [] }]

export const jsonSchema = (schema: z.ZodType): object => z.toJSONSchema(schema, { io: 'input', target: 'openapi-3.0' })
const described = (description: string, schema: z.ZodType = errorBody): object => ({
  ...jsonSchema(schema),
  description,
})

/** The schemas only describe. Bodies are checked in the handlers, after the key. */
export async function addOpenApi(app: FastifyInstance): Promise<void> {
  app.setValidatorCompiler(() => () => true)
  app.setSerializerCompiler(() => JSON.stringify)
  const header = (name: string, description: string) => ({ type: 'apiKey', in: 'header', name, description }) as const
  await app.register(swagger, {
    openapi: {
      info: {
        title: 'unavez payments API',
        version: '1',
        description: 'Pay-ins, payouts and charges, against a sandbox provider.',
      },
      components: {
        securitySchemes: {
          bearer: { type: 'http', scheme: 'bearer' },
          partner: header('X-Partner-Id', 'Your id.'),
          timestamp: header('X-Timestamp', 'Unix seconds, within 5 minutes.'),
          nonce: header('X-Nonce', 'New for each attempt.'),
          signature: header(
            'X-Signature',
            "Base64 of a DER ECDSA P-256 SHA-256 signature of five lines: the method, the path with its query, the timestamp, the nonce and the body's hex SHA-256.",
          ),
        },
      },
    },
  })
  app.get('/openapi.json', { schema: { hide: true } }, () => app.swagger())
}

export function describePost(summary: string, body: z.ZodType, isCharge: boolean): FastifySchema {
  const created = isCharge ? paymentView : z.object({ message: z.string(), data: paymentView })
  const key = z
    .string()
    .regex(isCharge ? /^[!-~]{1,255}$/ : /^[\w:.-]{1,128}$/)
    .describe('One for each operation, the same on its retries.')
  return {
    summary,
    security: isCharge ? BEARER : SIGNED,
    headers: jsonSchema(z.object({ [isCharge ? 'Idempotency-Key' : 'X-Idempotency-Key']: key })),
    body: jsonSchema(body),
    response: {
      200: described('An earlier attempt made this payment. Read its status.', created),
      201: described('Created', created),
      400: described('The key is missing or malformed, or a field is invalid'),
      401: described('Not authenticated'),
      ...(isCharge && { 402: described('Declined') }),
      409: described('IDEMPOTENCY_IN_FLIGHT, or IDEMPOTENCY_CONFLICT: the key is taken, with nothing to return'),
      422: described(`IDEMPOTENCY_KEY_REUSED${isCharge ? '' : ', INSUFFICIENT_FUNDS or PROVIDER_REJECTED'}`),
      502: described('The provider failed and may have paid. Retry with the same key.'),
      503: described('This attempt had no effect. Retry with the same key.'),
      504: described('The provider timed out and may have paid. Retry with the same key.'),
    },
  }
}

export function describeGet(summary: string, found: z.ZodType, isCharge = false): FastifySchema {
  return {
    summary,
    security: isCharge ? BEARER : SIGNED,
    response: { 200: described('Found', found), '4xx': described('Refused') },
  }
}
