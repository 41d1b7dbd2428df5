/** Every answer that is not the handler's own, and the headers that are added to one that is. */
import { randomUUID } from 'node:crypto'
import type { Decision } from '../../engine/claiming/decider.js'
import { otherServiceAdvice } from '../../engine/claiming/service.js'
import { infoOf } from '../../engine/key-info.js'
import type { Attempt, Conclusion } from '../../engine/running/attempt.js'
import { ANSWER } from '../../engine/storage/slots.js'
import { nameOf, UnreadableRecordError } from '../../engine/storage/store.js'
import { StepError } from '../../engine/work/steps.js'
import { type KeyRecord, mayBeLookedUp, WHOLE } from '../../model/record.js'
import type { Exchange } from '../exchange.js'
import { SMALL_BYTES } from '../memory/collector.js'
import type { Flaw } from '../parse.js'
import { type ResponseHeaders, type StoredResponse, toResponse, unpackResponse } from '../response.js'
import type { Judgement } from '../run/outcome.js'
import { REFUSALS, type Refusal, renderRefusal } from './refusals.js'
import { quickReplayOf, replayOf, withIdsOfRetry } from './replay.js'

type Answer = StoredResponse | Promise<StoredResponse>

/** Tells a caller that the request may have taken effect, whatever the status says. */
export const HELD: ResponseHeaders = { 'idempotency-status': 'unknown' }

/** The same, and that a retry goes on from where this attempt stopped. */
const PAUSED: ResponseHeaders = { ...HELD, 'idempotency-paused': 'true' }

/** The answer to a request that could not be parsed. */
export function answerToFlaw(exchange: Exchange, { refusal, finding, id }: Flaw): StoredResponse {
  const { caller, mode } = exchange
  // A refusal that is not the caller's fault tells nothing, and nobody should make writes by failing to log in.
  const isTelling = finding !== 'unrecorded' && (finding !== 'noTenant' || mode !== 'enforce')
  if (isTelling) exchange.report(finding, 'refused')
  return finding === 'noTenant' && caller.unnamed ? caller.unnamed.refuse() : exchange.refuse(refusal, id)
}

/** The answer to a request whose work may not run. */
export function answerToDecision(exchange: Exchange, { kind, record }: Exclude<Decision, { kind: 'run' }>): Answer {
  const { events, service, limits } = exchange.parts.engine
  // The answer may need this room.
  exchange.room.releaseRequest()
  switch (kind) {
    case 'completed':
      if (record.answer) return replayStored(exchange, record, record.answer, ANSWER)
      // A defined operation's payload is a value, which only its route can make a response of.
      return record.payload && !record.definition
        ? replayStored(exchange, record, record.payload)
        : exchange.refuse(REFUSALS.completed)
    case 'unknown':
      return answerToUnknown(exchange, record)
    case 'paused':
    case 'waiting':
    case 'handed-over':
    case 'other-version':
      events.fault('steps', 'This key has finished steps, and its route is no longer resumable', record)
      return withHeaders(exchange.refuse(REFUSALS.stepsChanged), PAUSED)
    case 'different-request':
      exchange.report('reusedKey', 'refused')
      return exchange.refuse(REFUSALS[kind])
    case 'other-service': {
      const advice = otherServiceAdvice(record, service.name)
      events.fault('service', advice, record)
      return exchange.refuse(REFUSALS.otherService(advice))
    }
    case 'too-many-waiters':
      return exchange.refuse(REFUSALS.tooManyWaiters(limits.waiters))
    case 'unavailable':
      return exchange.refuse(exchange.request.insteadOfClaim ?? REFUSALS.unavailable)
    default:
      return exchange.refuse(REFUSALS[kind])
  }
}

/** The headers that go with the handler's own response, where that is not the key's final result. */
export function marksOf(attempt: Attempt, judgement: Judgement, { held }: Conclusion): ResponseHeaders | undefined {
  const { outcome, isHandlers, enclosesDoubt } = judgement
  // The key is completed, but this answer is not its result.
  const isNotTheResult = outcome === 'executed' && !isHandlers
  // A transaction has rolled back, and with it the mutations that this answer reports as done.
  const isUndone = enclosesDoubt && outcome === 'unknown' && attempt.transaction !== undefined
  if (isNotTheResult || isUndone) return attempt.isGuarded ? HELD : {}
  return headersOfHeld(held)
}

/**
 * What goes out in place of a handler's answer that is withheld. Undefined if the handler's may go after all.
 * `error` is what the handler threw, if it did.
 */
export function answerInstead(
  exchange: Exchange,
  attempt: Attempt,
  { held, withheld }: Conclusion,
  status: number,
  error: unknown,
): Answer | undefined {
  const { profile } = exchange.parts.policy
  // The answer of unguarded work is withheld only if its transaction did not commit.
  if (!attempt.isGuarded) {
    return withheld && renderRefusal(profile, REFUSALS[withheld === 'rolled-back' ? 'unavailable' : 'notCommitted'])
  }
  const isStillHeld = withheld === 'unsettled' || (withheld === 'doubt' && error instanceof StepError)
  if (isStillHeld && held === 'unknown') return answerToUnknown(exchange, attempt.claimed)
  // A 5xx already tells the caller to ask again, in the API's own words.
  if (!withheld || (status >= 500 && (withheld === 'doubt' || withheld === 'misuse'))) return undefined
  return withHeaders(renderRefusal(profile, refusalFor(withheld, held)), headersOfHeld(held))
}

async function answerToUnknown(exchange: Exchange, record: KeyRecord): Promise<StoredResponse> {
  const { engine, lookup, policy } = exchange.parts
  const ask = async (): Promise<StoredResponse | undefined> => {
    const response = await lookup?.(infoOf(record))
    return response && toResponse(response)
  }
  // One look-up cannot speak for several steps, of which only some have run.
  const found = lookup && record.attempt && mayBeLookedUp(record.attempt.terms) && (await engine.lookUp(record, ask))
  if (found) return replayOfOwn(exchange, found, HELD)
  const savedError = policy.profile.replaysErrors && !record.effects[0]?.wasRejected && record.payload
  return withHeaders(
    savedError ? await replayStored(exchange, record, savedError) : exchange.refuse(REFUSALS.unknown),
    HELD,
  )
}

/** A response that is not stored, as a retry gets one that is. */
export async function replayOfOwn(
  exchange: Exchange,
  response: StoredResponse,
  headers: ResponseHeaders | undefined,
): Promise<StoredResponse> {
  return withHeaders(await replayShared(exchange, randomUUID(), response.body.length, async () => response), headers)
}

/** The usual response is small, plain and whole in its record. It needs no room, and no wait. */
function replayStored(exchange: Exchange, record: KeyRecord, payload: Uint8Array, name = WHOLE): Answer {
  const { engine, policy } = exchange.parts
  const refuse = (error: unknown): StoredResponse => {
    if (error instanceof NoLongerStored)
      return exchange.refuse(
        REFUSALS[record.state === 'completed' || record.state === 'cancelled' ? record.state : 'unknown'],
      )
    return exchange.refuse(error instanceof UnreadableRecordError ? REFUSALS.unreadable : REFUSALS.notLoaded)
  }
  try {
    const { size, beginning, load } = engine.payloads.locate(record, payload, name)
    const isAtHand = size <= SMALL_BYTES && beginning.length === size
    const quick = isAtHand && quickReplayOf(policy.profile, unpackResponse(beginning))
    if (quick) return replayed(exchange, quick)
    return replayShared(exchange, `${nameOf(record)} ${record.revision}`, size, () => load().then(responseIn)).catch(
      refuse,
    )
  } catch (error) {
    return refuse(error)
  }
}

/** The retries that are being answered at one time share one copy. */
async function replayShared(
  exchange: Exchange,
  name: string,
  bytes: number,
  load: () => Promise<StoredResponse>,
): Promise<StoredResponse> {
  const { parts, room, route, acceptEncoding } = exchange
  const response = await room.shareReplay(JSON.stringify([name, route, acceptEncoding]), bytes, async (makeRoom) =>
    replayOf(exchange, await load(), makeRoom),
  )
  // The key has been used, so this refusal must not read as "nothing has happened".
  return response === 'busy' ? withHeaders(exchange.refuse(parts.memory.busy), HELD) : replayed(exchange, response)
}

function replayed({ parts, route, id, header }: Exchange, response: StoredResponse): StoredResponse {
  parts.engine.events.emit({ type: 'answered', route, answer: 'replayed', id })
  return withIdsOfRetry(response, header)
}

class NoLongerStored extends Error {}

function responseIn(packed: Uint8Array | undefined): StoredResponse {
  if (!packed) throw new NoLongerStored()
  return unpackResponse(packed)
}

function refusalFor(withheld: NonNullable<Conclusion['withheld']>, held: Conclusion['held']): Refusal {
  if (withheld === 'mismatch') return REFUSALS.stepsChanged
  if (withheld === 'misuse') return REFUSALS.stepsFailed
  if (withheld === 'rolled-back' || (withheld === 'store' && !held)) return REFUSALS.unavailable
  return withheld === 'doubt' && held === 'unknown' ? REFUSALS.unknown : REFUSALS.running
}

function headersOfHeld(held: Conclusion['held']): ResponseHeaders | undefined {
  return held && (held === 'paused' ? PAUSED : HELD)
}

function withHeaders(response: StoredResponse, headers: ResponseHeaders | undefined): StoredResponse {
  return { ...response, headers: { ...response.headers, ...headers } }
}
