/** The JSON API behind the console: what it takes, and its routes. Its caller has checked the token. */

import type { IncomingMessage } from 'node:http'
import { json } from 'node:stream/consumers'
import { z } from 'zod'
import { messageOf } from '../../engine/events.js'
import { isStorableName, UnreadableRecordError } from '../../engine/storage/store.js'
import { STATES } from '../../model/record.js'
import type { KeyChange, Keys, KeyVerdict } from '../keys/keys.js'
import { toTime } from '../keys/listing.js'
import { inParallel } from '../keys/parallel.js'
import { carryOut, verdictAction } from './actions.js'
import type { Caller } from './operators.js'
import { dated, iso, keyJson, keyPageJson } from './present.js'
import { refusalText, type Spelling, settleKey, typedResponse, typedValue } from './settle.js'
import { summarize } from './summary.js'

const MOST_KEYS_IN_A_CALL = 500

const storableName = z.string().refine(isStorableName, 'write 1 to 255 characters')
const text = z.string().optional()
const signature = { by: z.string().nullish(), reason: z.string() }

const KEY_ID = z.strictObject({ tenant: storableName, key: storableName })

const KEY_FILTER = KEY_ID.partial().extend({
  state: z.enum([...STATES, 'open']).optional(),
  label: z.string().includes('=').optional(),
  definition: text,
  version: z.coerce.number().int().min(1).optional(),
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

const REPORT_FILTER = z.strictObject({ days: z.coerce.number().optional(), tenant: storableName.optional() })

const CHANGE = KEY_ID.extend({ ...signature, revision: z.number().optional() })

const CANCEL = CHANGE.extend({
  undo: z.boolean('write true to undo the finished steps, or false if it was put right by hand'),
  dryRun: z.boolean().optional(),
})

const MARKING = KEY_ID.extend({ ...signature, retention: text })

const notExecuted = { outcome: z.literal('not-executed'), force: z.boolean().optional(), newId: z.boolean().optional() }
const executed = {
  outcome: z.literal('executed'),
  response: z
    .strictObject({ status: z.number(), headers: z.record(z.string(), z.string()).default({}), body: text })
    .optional(),
  value: z.string('write it as JSON text, in a string, so that no number is rounded on the way').optional(),
}

const verdictOnOne = CHANGE.extend({ attemptId: text, step: z.string().nullish() })
const VERDICT = z.discriminatedUnion('outcome', [verdictOnOne.extend(notExecuted), verdictOnOne.extend(executed)])

const verdictOnMany = z.strictObject({
  keys: z
    .array(KEY_ID.extend({ attemptId: z.string(), step: z.string().nullish() }))
    .min(1)
    .max(MOST_KEYS_IN_A_CALL),
  ...signature,
  until: z.string().optional(),
  dryRun: z.boolean().optional(),
})
const MANY_VERDICTS = z.discriminatedUnion('outcome', [
  verdictOnMany.extend(notExecuted),
  verdictOnMany.extend(executed),
])

function verdictOf(given: z.infer<typeof VERDICT | typeof MANY_VERDICTS>): KeyVerdict {
  if (given.outcome === 'not-executed') return { outcome: 'not-executed', newId: given.newId }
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

export type Reply = readonly [status: number, body: object]

const LARGEST_BODY = 16 * 1024 * 1024

const SPELLING: Spelling = {
  step: (step) => `"step": ${JSON.stringify(step)}`,
  value: '"value"',
  response: '"response"',
  force: 'force the verdict',
  noUndo: 'a cancel that undoes nothing',
}

export const problem = (status: number, code: string, message: string): Reply => [status, { code, message }]

export async function answerApi(keys: Keys, caller: Caller, req: IncomingMessage, url: URL): Promise<Reply> {
  try {
    return await route(keys, caller, req, url)
  } catch (error) {
    if (error instanceof z.ZodError) {
      return problem(
        400,
        'invalid',
        error.issues.map(({ path, message }) => `${path.join('.') || 'request'}: ${message}`).join('; '),
      )
    }
    if (error instanceof SyntaxError) return problem(400, 'invalid', 'The request body is not JSON.')
    if (error instanceof RangeError || error instanceof TypeError) return problem(400, 'invalid', error.message)
    if (error instanceof UnreadableRecordError) return problem(500, 'unreadable', error.message)
    const doubt = req.method === 'GET' ? '' : ' A change may or may not have been saved.'
    return problem(503, 'store-unavailable', `The store failed: ${messageOf(error)}.${doubt}`)
  }
}

async function route(
  keys: Keys,
  caller: Caller,
  req: IncomingMessage,
  { pathname, searchParams }: URL,
): Promise<Reply> {
  const query = Object.fromEntries(searchParams)
  if (req.method !== 'GET' && caller.readOnly) {
    return problem(403, 'read-only', `The token of ${caller.name} is read-only, so it cannot change a key.`)
  }
  if (req.method === 'POST' && !(Number(req.headers['content-length']) <= LARGEST_BODY)) {
    return problem(413, 'too-large', `Send a Content-Length of at most ${LARGEST_BODY} bytes.`)
  }
  switch (`${req.method} ${pathname}`) {
    case 'GET /api/me':
      return [200, { name: caller.name, readOnly: caller.readOnly }]
    case 'GET /api/summary':
      return [200, await summarize(keys)]
    case 'GET /api/report':
      return [200, await keys.report(REPORT_FILTER.parse(query))]
    case 'GET /api/keys': {
      const labels = Object.fromEntries(searchParams.getAll('label').map((label) => label.split(/=(.*)/s, 2)))
      const page = await keys.list({ ...KEY_FILTER.parse(query), labels })
      return [
        200,
        { now: iso(page.now), keys: page.keys.map(keyJson), unreadable: page.unreadable, next: page.next ?? null },
      ]
    }
    case 'GET /api/key': {
      const key = await keyPageJson(keys, KEY_ID.parse(query))
      return key ? [200, key] : changed({ done: false, refusal: 'not-found' })
    }
    case 'POST /api/resolve': {
      const given = VERDICT.parse(await json(req))
      const options = { ...given, ...caller.sign(given), step: given.step ?? undefined }
      const verdict = verdictOf(given)
      return changed(await settleKey(keys, given, verdict, options, SPELLING), verdict)
    }
    case 'POST /api/resolve-many':
      return [200, { results: await resolveMany(keys, caller, await json(req)) }]
    case 'POST /api/cancel': {
      const given = CANCEL.parse(await json(req))
      return changed(await keys.cancel(given, { ...given, ...caller.sign(given) }, SPELLING.noUndo))
    }
    case 'POST /api/free': {
      const given = CHANGE.parse(await json(req))
      return changed(await keys.free(given, { ...given, ...caller.sign(given) }))
    }
    case 'POST /api/mark-taken': {
      const given = MARKING.parse(await json(req))
      return changed(await keys.markTaken(given, { ...given, ...caller.sign(given) }))
    }
    case 'POST /api/mark-handled': {
      const given = CHANGE.parse(await json(req))
      return changed(await keys.markHandled(given, { ...given, ...caller.sign(given) }))
    }
    case 'POST /api/erase': {
      const given = CHANGE.parse(await json(req))
      return changed(await keys.erase(given, { ...given, ...caller.sign(given) }))
    }
    default:
      return problem(404, 'no-such-route', 'The API has no such route.')
  }
}

function resolveMany(keys: Keys, caller: Caller, body: unknown): Promise<object[]> {
  const given = MANY_VERDICTS.parse(body)
  const verdict = verdictOf(given)
  const options = { ...caller.sign(given), force: 'force' in given && given.force === true }
  const until = given.until === undefined ? undefined : toTime('until', given.until)
  return inParallel(given.keys, async ({ tenant, key, attemptId, step }) => {
    const action = verdictAction(
      keys,
      { tenant, key, attemptId, step: step ?? undefined, verdict, until },
      options,
      SPELLING,
    )
    const { result, code = null, message = null, latest } = await carryOut(keys, action, { dryRun: given.dryRun })
    return {
      tenant,
      key,
      result: result === 'done' ? 'settled' : result,
      code,
      message,
      latest: latest ? dated(latest) : null,
    }
  })
}

function changed(change: KeyChange, verdict?: KeyVerdict): Reply {
  if (change.done) return [200, keyJson(change.key)]
  const message = refusalText(change, SPELLING, verdict)
  if (change.refusal === 'not-found') return problem(404, change.refusal, message)
  return [409, { code: change.refusal, message, key: keyJson(change.key) }]
}
