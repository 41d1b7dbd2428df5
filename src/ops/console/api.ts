/** The JSON API behind the console. Its caller has checked the token. */

import type { IncomingMessage } from 'node:http'
import { json } from 'node:stream/consumers'
import { z } from 'zod'
import { messageOf } from '../../engine/events.js'
import { UnreadableRecordError } from '../../engine/storage/errors.js'
import { toTime } from '../keys/circumstances.js'
import type { KeyChange, Keys } from '../keys/keys.js'
import { inParallel } from '../keys/parallel.js'
import { carryOut, verdictAction } from './actions.js'
import * as requests from './api-requests.js'
import type { Caller } from './operators.js'
import { iso, keyDetail, keyJson } from './present.js'
import { refusalText, type Spelling, settleKey } from './settle.js'
import { summarize } from './summary.js'

export type Reply = readonly [status: number, body: object]

const LARGEST_BODY = 16 * 1024 * 1024

const SPELLING: Spelling = {
  step: (step) => `"step": ${JSON.stringify(step)}`,
  value: '"value"',
  response: '"response"',
  force: 'force the verdict',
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
      return [200, await keys.report(requests.reportFilter.parse(query))]
    case 'GET /api/keys': {
      const labels = Object.fromEntries(searchParams.getAll('label').map((label) => label.split(/=(.*)/s, 2)))
      const page = await keys.list({ ...requests.filter.parse(query), labels })
      return [
        200,
        { now: iso(page.now), keys: page.keys.map(keyJson), unreadable: page.unreadable, next: page.next ?? null },
      ]
    }
    case 'GET /api/key': {
      const key = await keys.get(requests.id.parse(query))
      return key ? [200, await keyDetail(keys, key)] : changed({ done: false, refusal: 'not-found' })
    }
    case 'POST /api/resolve': {
      const given = requests.verdict.parse(await json(req))
      const options = { ...given, ...caller.sign(given), step: given.step ?? undefined }
      return changed(await settleKey(keys, given, requests.verdictOf(given), options, SPELLING))
    }
    case 'POST /api/resolve-many':
      return [200, { results: await resolveMany(keys, caller, await json(req)) }]
    case 'POST /api/free': {
      const given = requests.change.parse(await json(req))
      return changed(await keys.free(given, { ...given, ...caller.sign(given) }))
    }
    case 'POST /api/mark-taken': {
      const given = requests.marking.parse(await json(req))
      return changed(await keys.markTaken(given, { ...given, ...caller.sign(given) }))
    }
    case 'POST /api/mark-handled': {
      const given = requests.change.parse(await json(req))
      return changed(await keys.markHandled(given, { ...given, ...caller.sign(given) }))
    }
    case 'POST /api/erase': {
      const given = requests.change.parse(await json(req))
      return changed(await keys.erase(given, { ...given, ...caller.sign(given) }))
    }
    default:
      return problem(404, 'no-such-route', 'The API has no such route.')
  }
}

function resolveMany(keys: Keys, caller: Caller, body: unknown): Promise<object[]> {
  const given = requests.manyVerdicts.parse(body)
  const verdict = requests.verdictOf(given)
  const options = { ...caller.sign(given), force: 'force' in given && given.force === true }
  const until = given.until === undefined ? undefined : toTime('until', given.until)
  return inParallel(given.keys, async ({ tenant, key, attemptId, step }) => {
    const action = verdictAction(
      keys,
      { tenant, key, attemptId, step: step ?? undefined, verdict, until },
      options,
      SPELLING,
    )
    const { result, code = null, message = null } = await carryOut(keys, action, { dryRun: given.dryRun })
    return { tenant, key, result: result === 'done' ? 'settled' : result, code, message }
  })
}

function changed(change: KeyChange): Reply {
  if (change.done) return [200, keyJson(change.key)]
  const message = refusalText(change, SPELLING)
  if (change.refusal === 'not-found') return problem(404, change.refusal, message)
  return [409, { code: change.refusal, message, key: keyJson(change.key) }]
}
