import { z } from 'zod'
import { ApiError } from './api-error.js'
import type { PaymentType } from './tables.js'

/** What people put between digits, and the invisible marks that come along when a number is copied. */
const SEPARATORS = /[\s\p{Pd}\p{Cf}().]/gu
const CURRENCIES = new Set(Intl.supportedValuesOf('currency'))
const LARGEST_AMOUNT = 999_999_999_999

function mobileNumber(typed: string): string | undefined {
  return /^(?:\+57|0057|57)?(3\d{9})$/.exec(typed.normalize('NFKC').replace(SEPARATORS, ''))?.[1]
}

function brebKey(typed: string): string | undefined {
  const key = typed.replace(/\p{Cf}/gu, '').trim()
  // A merchant code or a document number. Unspaced, 573001234567 may be either that or a phone, so it is left alone.
  if (/^[a-z\d]{6,18}$/i.test(key) || /^@[a-z\d]{1,20}$/i.test(key)) return key
  if (key.length <= 254 && z.email().safeParse(key).success) return key.toLowerCase()
  if (/^\d{1,3}(\.\d{3}){1,5}$/.test(key) && key.length >= 7) return key.replaceAll('.', '')
  return mobileNumber(key)
}

/** Text that `clean` accepts, in the form that it gives. Digits may come as a JSON number, though it is described as text. */
export function typed(
  rule: string,
  example: string,
  clean: (text: string) => string | undefined,
): z.ZodType<string, string | number> {
  return z
    .union([z.string().max(255, rule), z.int(rule)], rule)
    .meta({ description: rule, example, anyOf: undefined, type: 'string' })
    .transform((value, context) => {
      const cleaned = clean(`${value}`)
      if (cleaned === undefined) context.addIssue({ code: 'custom', message: rule })
      return cleaned ?? z.NEVER
    })
}

export const label = typed('must be text of 1 to 255 characters, without control characters', 'order-1', (text) =>
  text !== '' && text.isWellFormed() && !/\p{Cc}/u.test(text) ? text : undefined,
)

function amount(unit: string, most: number): z.ZodInt {
  const rule = `must be a whole number of ${unit} from 1 to ${most}`
  return z.int(rule).min(1, rule).max(most, rule).meta({ description: rule, example: 50_000 })
}

export interface Order {
  readonly amount: number
  readonly currency?: string | null | undefined
  readonly reference?: string | null | undefined
  readonly externalId?: string | null | undefined
  readonly phoneNumber?: string
  readonly brebKey?: string
}

export function orderSchemas(brebLimit: number): Record<PaymentType, z.ZodType<Order>> {
  // A field that was dropped in silence might be one that changes what its sender meant to pay.
  const common = z.strictObject(
    {
      amount: amount('pesos', LARGEST_AMOUNT),
      currency: typed('must be COP or be left out, since this route moves pesos', 'COP', (code) =>
        code.trim().toUpperCase() === 'COP' ? 'COP' : undefined,
      ).nullish(),
      reference: label.nullish(),
      externalId: label.nullish(),
    },
    'must be a JSON object',
  )
  const toPhone = common.extend({
    phoneNumber: typed('must be a Colombian mobile number, such as +57 300 123 4567', '3001234567', mobileNumber),
  })
  const breb = common.extend({ amount: amount('pesos', brebLimit) })
  const keyRule =
    'must be a mobile number, an e-mail address, @ and up to 20 letters or digits, a merchant code or a document number'
  return {
    PAYIN_PUSH: toPhone,
    PAYIN_QR: common,
    BREB_PAYIN_QR: breb,
    BREB_PAYIN_KEY: breb,
    PAYOUT: toPhone,
    BREB_PAYOUT: breb.extend({ brebKey: typed(keyRule, '@ana', brebKey) }),
    CHARGE: common.extend({
      amount: amount('minor units', LARGEST_AMOUNT),
      currency: typed('must be an ISO 4217 code, such as usd', 'usd', (code) =>
        CURRENCIES.has(code.trim().toUpperCase()) ? code.trim().toLowerCase() : undefined,
      ),
    }),
  }
}

/** Throws a 400 that names the field. */
export function check<T>(schema: z.ZodType<T>, value: unknown): T {
  const result = schema.safeParse(value)
  if (result.success) return result.data
  const problems = result.error.issues.map((issue) =>
    issue.code === 'unrecognized_keys'
      ? { field: issue.keys[0]?.slice(0, 100), message: 'is not a field that this route takes' }
      : { field: issue.path.join('.') || 'body', message: issue.message },
  )
  const text = new Set(problems.map(({ field, message }) => `${field} ${message}`))
  throw new ApiError(400, 'INVALID_REQUEST', [...text].join('; '), problems[0]?.field)
}

function namesIn(json: string): number {
  return json.replace(/\\./g, '').replace(/"[^"]*"|[^":]+/g, '').length
}

export function parseBody<T>(schema: z.ZodType<T>, body: Uint8Array): T {
  let value: unknown
  let repeated: number
  try {
    const text = new TextDecoder('utf-8', { fatal: true }).decode(body)
    value = JSON.parse(text)
    repeated = namesIn(text) - namesIn(JSON.stringify(value))
  } catch {
    throw new ApiError(400, 'INVALID_REQUEST', 'body must be valid JSON, in UTF-8', 'body')
  }
  // `JSON.parse` keeps the last of two amounts, and whatever approved the payment may have read the first.
  if (repeated > 0) throw new ApiError(400, 'INVALID_REQUEST', 'body must not repeat a name', 'body')
  return check(schema, value)
}
