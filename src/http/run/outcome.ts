/** What a response says of the work: whether it had its effect, and whose word that is. */

import type { Reception } from '../../engine/claiming/request.js'
import { kindOf } from '../../engine/events.js'
import type { Work } from '../../engine/work/work.js'
import type { Result } from '../../model/effects.js'
import { type Cause, isOutcome, type Outcome } from '../../model/record.js'
import { DAY } from '../../model/states.js'
import { isDecline } from '../../model/unique.js'
import { redirectMarks } from '../claim/redirects.js'
import type { Exchange } from '../exchange.js'
import { isRespelling } from '../path-key.js'
import type { Classify } from '../policy.js'
import { isFinalRejection, outcomeOfStatus, type Profile } from '../profiles.js'
import { MARKS, packResponse, type StoredResponse } from '../response.js'
import { mayEncloseFailure, outcomeOfEnclosed } from './enclosed-failures.js'

/** Who made a response. An adapter hands this to the flow with each one, because only the handler's word is proof. */
export type Author = Maker & {
  /** The adapter cannot rule out that other code answered while the handler still ran, so this never frees a key. */
  readonly unsure?: boolean
}

type Maker =
  /** The handler itself. */
  | { readonly by: 'handler' }
  /** An error handler, which rendered what the handler threw, or what other code threw after its answer. */
  | { readonly by: 'error-handler'; readonly error: unknown; readonly followsAnswer?: boolean }
  /**
   * Other code that ran once the handler had answered or passed the request on, such as a hook or a later route.
   * `handlerStatus` is the status of the handler's own answer, if it gave one.
   */
  | { readonly by: 'later-code'; readonly handlerStatus?: number | undefined }

export const HANDLER: Author = { by: 'handler' }

/** What is known of a response besides its status and its author. */
interface Evidence {
  /** The handler threw in a transaction that it wrote through, and no throw may commit half of one. */
  readonly isThrowInTransaction?: boolean | undefined
  /** What the user's `classify` said. */
  readonly classified?: Outcome | 'failed' | undefined
  /** What the failures inside its body mean. */
  readonly enclosed?: Outcome | undefined
}

export interface Judgement {
  readonly outcome: Outcome
  /** Whose word the outcome rests on. */
  readonly cause: Cause
  /** Whether the response says what the handler meant. */
  readonly isHandlers: boolean
  /** Whether its body reports a failure that may have followed an effect. */
  readonly enclosesDoubt: boolean
  /** Set if an error handler made the response. */
  readonly thrown: { readonly error: unknown } | undefined
}

/** Undefined for the usual response, of which there is no more to find out. */
export function gatherEvidence(
  { parts: { engine, policy }, request }: Exchange,
  work: Work,
  response: StoredResponse,
  author: Author,
): Promise<Evidence> | undefined {
  const { profile, classify } = policy
  const transaction = author.by === 'error-handler' ? work.attempt.transaction : undefined
  const mayEnclose = mayEncloseFailure(response, profile)
  if (!transaction && !classify && !mayEnclose) return undefined
  const gather = async (): Promise<Evidence> => ({
    isThrowInTransaction: transaction && (await transaction.isRollbackProof()),
    classified: classify && (await askClassify(classify, work, response)),
    enclosed: mayEnclose
      ? await outcomeOfEnclosed(response, request.url, profile, engine.limits.responseBytes)
      : undefined,
  })
  return gather()
}

/** The work's own word comes first, then a throw, then `classify`, then a failure inside a success, then the profile. */
export function judge(
  { parts: { policy }, request }: Exchange,
  work: Work,
  response: StoredResponse,
  author: Author,
  { isThrowInTransaction, classified, enclosed }: Evidence = {},
): Judgement {
  const { status } = response
  const { attempt } = work
  const isHandlers = !isThrowInTransaction && speaksForHandler(author, status, policy.profile)
  const thrown = author.by === 'error-handler' ? author : undefined
  const enclosesDoubt = enclosed === 'unknown'
  const judged = (outcome: Outcome, cause: Cause): Judgement => ({ outcome, cause, isHandlers, enclosesDoubt, thrown })

  const declared = work.declaration.outcome ?? outcomeInHeader(response)
  if (classified === 'failed' && declared !== 'executed') return judged('unknown', 'hook-failed')
  if (declared) return judged(declared, 'declared')
  if (thrown && !author.unsure && work.provesNoEffect(thrown.error)) return judged('not-executed', 'throw')
  if (!isHandlers) return judged('unknown', 'throw')
  if (!author.unsure && isRespelling(request.speller, request.url, response))
    return judged('not-executed', `status-${status}`)
  if (isOutcome(classified)) return judged(classified, 'declared')
  // GraphQL and tRPC have caught the throw, and have reported it in the body.
  if (enclosesDoubt) return judged('unknown', 'throw')
  const outcome = (author.unsure ? undefined : enclosed) ?? outcomeOfStatus(policy.profile, status)
  // A repeat may be rejected just because the first attempt paid, or is still paying.
  const isRejectedRepeat = status >= 400 && !attempt.steps && attempt.claimed.attempt?.continues
  return judged(outcome === 'executed' && isRejectedRepeat ? 'unknown' : outcome, `status-${status}`)
}

/** What the engine is to save. */
export function endingOf(exchange: Exchange, work: Work, response: StoredResponse, judgement: Judgement): Result {
  const { profile } = exchange.parts.policy
  const { outcome, cause, isHandlers, thrown } = judgement
  if (outcome === 'executed') {
    const payload = isHandlers ? payloadOf(exchange, response) : undefined
    const isRejection = isHandlers && response.status >= 400
    const hadEffect = (isRejection && cause === 'declared') || undefined
    return {
      outcome,
      payload,
      isRejection,
      hadEffect,
      isDecline: isRejection && !hadEffect && isDecline(response.status),
    }
  }
  const reason = { cause, error: thrown && kindOf(thrown.error) }
  if (outcome === 'not-executed') {
    const spendsId = isHandlers && isFinalRejection(profile, response.status)
    const pins = response.headers['idempotency-paused'] !== undefined
    return { ...work.endingOfNoEffect(reason), spendsId, pins, keptMs: response.status === 401 ? DAY : undefined }
  }
  // A saved 429 that was made of a throw, or that hides a doubt, would tell a retry that nothing had happened.
  const saysUnknown = outcomeOfStatus(profile, response.status) === 'unknown'
  return { outcome, reason, payload: saysUnknown ? payloadOf(exchange, response) : undefined }
}

/** An API can give any status but a success or a decline before it looks at the credential. */
export function receptionOf(status: number, { cause }: Judgement): Reception {
  if (status < 300 || status === 402) return 'accepted'
  // A 409 may be a provider's "duplicate", and a redirect may follow a payment.
  return status >= 400 && status < 500 && status !== 409 && cause !== 'declared' ? 'rejected' : 'unclear'
}

/** The response as it is stored. Undefined if it is not to be replayed. */
export function payloadOf(exchange: Exchange, response: StoredResponse): Uint8Array | undefined {
  const { parts, request, hosts, fingerprintAt, acceptEncoding } = exchange
  if (!exchange.storesResponse || exchange.copy?.isWhole === false) return undefined
  if (response.body.length > parts.engine.limits.responseBytes) return undefined
  const redirect = fingerprintAt && redirectMarks(response, request.url, hosts, fingerprintAt)
  const isNegotiated = acceptEncoding !== undefined && response.headers['content-encoding'] !== undefined
  if (redirect === undefined && !isNegotiated) return packResponse(response)
  const headers = { ...response.headers, ...redirect }
  if (isNegotiated) headers[MARKS.negotiated] = 'true'
  return packResponse({ ...response, headers })
}

async function askClassify(classify: Classify, work: Work, response: StoredResponse): Promise<Evidence['classified']> {
  try {
    const outcome = await classify(response)
    if (outcome === undefined || isOutcome(outcome)) return outcome
    work.fault('classify', 'classify returned something that is not an outcome')
  } catch (error) {
    work.fault('classify', error)
  }
  return 'failed'
}

/** A header that says something else is taken for a doubt. */
function outcomeInHeader({ headers }: StoredResponse): Outcome | undefined {
  const said = headers['idempotency-outcome']?.toString().trim().toLowerCase()
  return said === undefined || isOutcome(said) ? said : 'unknown'
}

/** Whether a response with this status says what the handler meant. If not, it proves nothing about the work. */
export function speaksForHandler(author: Author, status: number, profile: Profile): boolean {
  const meaning = (of: number): Outcome => outcomeOfStatus(profile, of)
  if (author.unsure && meaning(status) === 'not-executed') return false
  switch (author.by) {
    case 'handler':
      return true
    case 'error-handler': {
      const meant = deliberateStatusOf(author.error)
      return meant === status || (meant !== undefined && meant >= 400 && meaning(meant) === meaning(status))
    }
    case 'later-code': {
      const { handlerStatus } = author
      // With no word from the handler, a success can complete the key, but an error may hide a payment.
      if (handlerStatus === undefined) return status < 400
      return handlerStatus < 400 === status < 400 && meaning(handlerStatus) === meaning(status)
    }
  }
}

/** The `type` that Express's body parsers give their errors. They run before any work. */
const BODY_PARSER_ERROR = /^(entity|encoding|charset|request|parameters|querystring)\./

/**
 * The status of a framework's own way to answer by throwing: `http-errors`, Nest's `HttpException` or Hono's
 * `HTTPException`. An HTTP client's error has a `status` too, but it is somebody else's.
 */
export function deliberateStatusOf(error: unknown): number | undefined {
  if (!(error instanceof Error) || !('status' in error) || typeof error.status !== 'number') return undefined
  const { status } = error
  if ('expose' in error && typeof error.expose === 'boolean' && 'statusCode' in error && error.statusCode === status) {
    // The errors that `http-errors` makes inherit `expose`. On one that it only wraps, the status may be a provider's.
    const isItsOwn = 'expose' in Object.getPrototypeOf(error)
    return isItsOwn || ('type' in error && BODY_PARSER_ERROR.test(String(error.type))) ? status : undefined
  }
  for (let kind = Object.getPrototypeOf(error); kind; kind = Object.getPrototypeOf(kind)) {
    if (/^_?(HttpException|HTTPException)$/.test(kind.constructor?.name) && 'getResponse' in error) return status
  }
  return undefined
}
