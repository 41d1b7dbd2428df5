/** What the JSON API takes. */
import { z } from 'zod'
import { isStorableName } from '../../engine/storage/store.js'
import { STATES } from '../../model/record.js'
import type { KeyVerdict } from '../keys/keys.js'
import { typedResponse } from './typed-response.js'
import { typedValue } from './typed-value.js'

const MOST_KEYS_IN_A_CALL = 500

const name = z.string().refine(isStorableName, 'write 1 to 255 characters')
const text = z.string().optional()
const signature = { by: z.string().nullish(), reason: z.string() }

export const id = z.strictObject({ tenant: name, key: name })

export const filter = id.partial().extend({
  state: z.enum([...STATES, 'open']).optional(),
  label: z.string().includes('=').optional(),
  search: text,
  exact: text,
  operationId: text,
  contradicted: z.stringbool().optional(),
  cause: text,
  route: text,
  since: text,
  until: text,
  olderThan: text,
  newerThan: text,
  after: text,
  limit: z.coerce.number().int().min(1).max(1000).optional(),
})

export const reportFilter = z.strictObject({ days: z.coerce.number().optional(), tenant: name.optional() })

export const change = id.extend({ ...signature, revision: z.number().optional() })

export const marking = id.extend({ ...signature, retention: text })

const notExecuted = { outcome: z.literal('not-executed'), force: z.boolean().optional() }
const executed = {
  outcome: z.literal('executed'),
  response: z
    .strictObject({ status: z.number(), headers: z.record(z.string(), z.string()).default({}), body: text })
    .optional(),
  value: z.string('write it as JSON text, in a string, so that no number is rounded on the way').optional(),
}

const oneKey = change.extend({ attemptId: text, step: z.string().nullish() })
export const verdict = z.discriminatedUnion('outcome', [oneKey.extend(notExecuted), oneKey.extend(executed)])

const manyKeys = z.strictObject({
  keys: z
    .array(id.extend({ attemptId: z.string(), step: z.string().nullish() }))
    .min(1)
    .max(MOST_KEYS_IN_A_CALL),
  ...signature,
  until: z.string().optional(),
  dryRun: z.boolean().optional(),
})
export const manyVerdicts = z.discriminatedUnion('outcome', [manyKeys.extend(notExecuted), manyKeys.extend(executed)])

export function verdictOf(given: z.infer<typeof verdict | typeof manyVerdicts>): KeyVerdict {
  if (given.outcome === 'not-executed') return { outcome: 'not-executed' }
  const { outcome, response, value } = given
  if (value !== undefined && !response) return { outcome, json: typedValue(Buffer.from(value)) }
  if (value !== undefined || !response) {
    throw new TypeError('Give either "value", for a step or a key of once, or "response", for a key of a route')
  }
  const { status, headers, body } = response
  return {
    outcome,
    response: body === undefined ? { status, headers } : typedResponse(status, headers, Buffer.from(body)),
  }
}
