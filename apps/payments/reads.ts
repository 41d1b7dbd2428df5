import type { FastifyInstance, FastifyRequest } from 'fastify'
import { z } from 'zod'
import { ApiError } from './api-error.js'
import type { Auth } from './auth.js'
import { check, label, typed } from './bodies.js'
import type { Database } from './database.js'
import type { Ledger } from './ledger.js'
import { matching } from './listing.js'
import { describeRoute, queryOf } from './openapi.js'
import { type Payment, STATUSES, type Tables, TRANSACTION_TYPES } from './tables.js'
import { type PaymentView, viewOf } from './views.js'

const LARGEST_PAGE = 100
const LIMIT_RULE = `must be a whole number from 1 to ${LARGEST_PAGE}`

function oneOf<const Name extends string>(names: readonly Name[]): z.ZodType<Name> {
  const upperCase = (value: unknown): unknown => (typeof value === 'string' ? value.toUpperCase() : value)
  return z.preprocess(upperCase, z.enum(names, `must be one of ${names.join(', ')}`))
}

const time = typed(
  'must be a time such as 2026-03-01T08:00:00Z, or a date, which starts at midnight in Colombia',
  '2026-03-01',
  (text) => {
    if (z.iso.date().safeParse(text).success) return `${text}T00:00:00-05:00`
    // An offset's plus sign that was not escaped arrives as a space.
    return z.iso.datetime({ offset: true }).safeParse(text.replace(/ (?=\d\d:\d\d$)/, '+')).data
  },
).transform(Date.parse)

// A misspelt filter must not list everything, since its caller would take another payment for the one that it sought.
const chargeFilter = z.strictObject({
  externalId: label.optional(),
  idempotencyKey: label.optional(),
  status: oneOf(STATUSES).optional(),
  createdFrom: time.optional(),
  createdBefore: time.optional(),
  limit: z.coerce
    .number(LIMIT_RULE)
    .int(LIMIT_RULE)
    .min(1, LIMIT_RULE)
    .max(LARGEST_PAGE, LIMIT_RULE)
    .default(LARGEST_PAGE),
  after: label.optional().describe('The `next` of the page before.'),
})
const transactionFilter = chargeFilter.extend({ type: oneOf(TRANSACTION_TYPES).optional() })

type ById = { Params: { id: string } }

/** The GET routes: the balance, and transactions and charges, singly or in pages. */
export function addReads(app: FastifyInstance, auth: Auth, db: Database<Tables>, ledger: Ledger): void {
  async function find({ partnerId }: FastifyRequest, id: string, isCharge: boolean): Promise<Payment> {
    const payment = /^\w+$/.test(id) ? await ledger.byId(partnerId, id) : undefined
    if (payment && (payment.type === 'CHARGE') === isCharge) return payment
    throw new ApiError(404, 'NOT_FOUND', `You have no ${isCharge ? 'charge' : 'transaction'} with this id.`)
  }

  async function list(
    request: FastifyRequest,
    isCharge: boolean,
  ): Promise<{ data: PaymentView[]; next: string | undefined }> {
    const { limit, after, ...filter } = isCharge
      ? { ...check(chargeFilter, request.query), type: 'CHARGE' as const }
      : check(transactionFilter, request.query)
    const last = after === undefined ? undefined : await find(request, after, isCharge)
    const found = await matching(db, request.partnerId, { ...filter, after: last })
      .limit(limit + 1)
      .execute()
    return { data: found.slice(0, limit).map(viewOf), next: found.length > limit ? found[limit - 1]?.id : undefined }
  }

  app.get(
    '/v1/co/balance',
    {
      preHandler: auth.bySignature,
      schema: describeRoute(
        'Transactions',
        { operationId: 'getBalance', summary: 'Read your balance, in pesos' },
        'BalanceResponse',
      ),
    },
    async (request) => ({ data: await ledger.balance(request.partnerId) }),
  )
  app.get(
    '/v1/co/transactions',
    {
      preHandler: auth.bySignature,
      schema: {
        ...describeRoute(
          'Transactions',
          { operationId: 'listTransactions', summary: 'List transactions, newest first' },
          'PaymentPage',
        ),
        querystring: queryOf(transactionFilter),
      },
    },
    (request) => list(request, false),
  )
  app.get<ById>(
    '/v1/co/transactions/:id',
    {
      preHandler: auth.bySignature,
      schema: describeRoute(
        'Transactions',
        { operationId: 'getTransaction', summary: 'Read a transaction' },
        'TransactionResponse',
      ),
    },
    async (request) => ({ data: viewOf(await find(request, request.params.id, false)) }),
  )
  app.get(
    '/v1/charges',
    {
      preHandler: auth.byBearer,
      schema: {
        ...describeRoute(
          'Charges',
          { operationId: 'listCharges', summary: 'List charges, newest first' },
          'PaymentPage',
        ),
        querystring: queryOf(chargeFilter),
      },
    },
    (request) => list(request, true),
  )
  app.get<ById>(
    '/v1/charges/:id',
    {
      preHandler: auth.byBearer,
      schema: describeRoute('Charges', { operationId: 'getCharge', summary: 'Read a charge' }, 'Payment'),
    },
    async (request) => viewOf(await find(request, request.params.id, true)),
  )
}
