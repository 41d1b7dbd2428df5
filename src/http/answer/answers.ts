import { randomUUID } from 'node:crypto'
import type { Decision } from '../../engine/claiming/decider.js'
import type { Engine } from '../../engine/engine.js'
import { infoOf, type KeyInfo } from '../../engine/key-info.js'
import type { Conclusion } from '../../engine/running/attempt.js'
import { type Hold, SMALL_BYTES } from '../../engine/semaphore.js'
import { UnreadableRecordError } from '../../engine/storage/errors.js'
import { type KeyId, nameOf } from '../../engine/storage/store.js'
import { otherServiceAdvice } from '../../engine/work/services.js'
import { StepError } from '../../engine/work/steps.js'
import { type KeyRecord, mayBeLookedUp } from '../../model/record.js'
import type { Exchange } from '../exchange.js'
import type { Memory } from '../memory/memory.js'
import type { Profile } from '../profiles.js'
import {
  type ResponseHeaders,
  type ResponseInput,
  type StoredResponse,
  toResponse,
  unpackResponse,
} from '../response.js'
import { REFUSALS, type Refusal, renderRefusal } from './refusals.js'
import { quickReplayOf, replayOf, withIdsOfRetry } from './replay.js'

export type Lookup = (key: KeyInfo) => Promise<ResponseInput | undefined>

/** Tells a caller that the request may have taken effect, whatever the status says. */
export const HELD: ResponseHeaders = { 'idempotency-status': 'unknown' }

/** The same, and that a retry goes on from where this attempt stopped. */
const PAUSED: ResponseHeaders = { ...HELD, 'idempotency-paused': 'true' }

export function provisionalHeaders(held: Conclusion['held']): ResponseHeaders | undefined {
  return held && (held === 'paused' ? PAUSED : HELD)
}

/** Makes every answer of one route that is not its handler's own. */
export class Answers {
  constructor(
    private readonly engine: Engine,
    private readonly memory: Memory,
    private readonly profile: Profile,
    private readonly lookup: Lookup | undefined,
  ) {}

  refuse(route: string, refusal: Refusal, id?: KeyId): StoredResponse {
    this.engine.events.emit({
      type: 'answered',
      route,
      answer: refusal.code,
      id: id && { tenant: id.tenant, key: id.key },
    })
    return renderRefusal(this.profile, refusal)
  }

  /** The answer to a request that got no room in memory. */
  refuseAsBusy(route: string, id?: KeyId): StoredResponse {
    this.engine.events.emit({ type: 'limited', limit: 'bufferedBytes', route })
    return this.refuse(route, this.memory.busy, id)
  }

  /** The answer to a request whose work may not run. */
  toDecision(
    exchange: Exchange,
    { kind, record }: Exclude<Decision, { kind: 'run' }>,
  ): StoredResponse | Promise<StoredResponse> {
    const { events, service } = this.engine
    const refuse = (refusal: Refusal): StoredResponse => this.refuse(exchange.route, refusal, exchange)
    switch (kind) {
      case 'completed':
        return record.payload ? this.replayStored(exchange, record, record.payload) : refuse(REFUSALS.completed)
      case 'unknown':
        return this.toUnknown(exchange, record)
      case 'paused':
        events.fault('steps', 'This key has finished steps, and its route is no longer resumable', record)
        return withHeaders(refuse(REFUSALS.stepsChanged), PAUSED)
      case 'other-service': {
        const advice = otherServiceAdvice(record, service.name)
        events.fault('service', advice, record)
        return refuse(REFUSALS.otherService(advice))
      }
      case 'too-many-waiters':
        return refuse(REFUSALS.tooManyWaiters(this.engine.limits.waiters))
      default:
        return refuse(REFUSALS[kind])
    }
  }

  /**
   * What goes out in place of a handler's answer that is withheld. Undefined if the handler's may go after all.
   * `error` is what the handler threw, if it did.
   */
  async inPlaceOf(
    exchange: Exchange,
    { status, error }: { readonly status: number; readonly error: unknown },
    { held, withheld }: Conclusion,
    claimed: KeyRecord,
  ): Promise<StoredResponse | undefined> {
    const isStillHeld = withheld === 'unsettled' || (withheld === 'doubt' && error instanceof StepError)
    if (isStillHeld && held === 'unknown') return this.toUnknown(exchange, claimed)
    // A 5xx already tells the caller to ask again, in the API's own words.
    if (!withheld || (status >= 500 && (withheld === 'doubt' || withheld === 'misuse'))) return undefined
    return withHeaders(renderRefusal(this.profile, refusalFor(withheld, held)), provisionalHeaders(held))
  }

  /** The same for work that ran unguarded, whose answer is withheld only if its transaction did not commit. */
  inPlaceOfUnguarded({ withheld }: Conclusion): StoredResponse | undefined {
    return (
      withheld && renderRefusal(this.profile, REFUSALS[withheld === 'rolled-back' ? 'unavailable' : 'notCommitted'])
    )
  }

  private async toUnknown(exchange: Exchange, record: KeyRecord): Promise<StoredResponse> {
    const { lookup, profile } = this
    const ask = async (): Promise<StoredResponse | undefined> => {
      const response = await lookup?.(infoOf(record))
      return response && toResponse(response)
    }
    // One look-up cannot speak for several steps, of which only some have run.
    const found =
      lookup && record.attempt && mayBeLookedUp(record.attempt.terms) && (await this.engine.lookUp(record, ask))
    const savedError = profile.replaysErrors && !record.effects[0]?.wasRejected ? record.payload : undefined
    const response = found
      ? this.replay(exchange, randomUUID(), found.body.length, async () => found)
      : savedError
        ? this.replayStored(exchange, record, savedError)
        : this.refuse(exchange.route, REFUSALS.unknown, exchange)
    return withHeaders(await response, HELD)
  }

  private async replayStored(exchange: Exchange, record: KeyRecord, payload: Uint8Array): Promise<StoredResponse> {
    const refuse = (refusal: Refusal): StoredResponse => this.refuse(exchange.route, refusal, exchange)
    try {
      const stored = this.engine.payloads.locate(record, payload)
      const quick = stored.size <= SMALL_BYTES && quickReplayOf(this.profile, responseIn(await stored.load()))
      if (quick) return this.replayed(exchange, quick)
      const load = (): Promise<StoredResponse> => stored.load().then(responseIn)
      return await this.replay(exchange, `${nameOf(record)} ${record.revision}`, stored.size, load)
    } catch (error) {
      if (error instanceof NoLongerStored)
        return refuse(record.state === 'completed' ? REFUSALS.completed : REFUSALS.unknown)
      return refuse(error instanceof UnreadableRecordError ? REFUSALS.unreadable : REFUSALS.notLoaded)
    }
  }

  /** Room is found before the response is loaded, and the retries that are being answered at one time share it. */
  private async replay(
    exchange: Exchange,
    name: string,
    bytes: number,
    load: () => Promise<StoredResponse>,
  ): Promise<StoredResponse> {
    const { memory, profile } = this
    const { route, holder, res, acceptEncoding } = exchange
    const make = async (hold: Hold): Promise<StoredResponse | 'busy'> =>
      replayOf(profile, await load(), acceptEncoding, hold, memory)
    const response = await memory.share(JSON.stringify([name, route, acceptEncoding]), holder, bytes, res, make)
    // The key has been used, so this refusal must not read as "nothing has happened".
    return response === 'busy'
      ? withHeaders(this.refuseAsBusy(route, exchange), HELD)
      : this.replayed(exchange, response)
  }

  private replayed({ route, tenant, key, header }: Exchange, response: StoredResponse): StoredResponse {
    this.engine.events.emit({ type: 'answered', route, answer: 'replayed', id: { tenant, key } })
    return withIdsOfRetry(response, header)
  }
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

function withHeaders(response: StoredResponse, headers: ResponseHeaders | undefined): StoredResponse {
  return { ...response, headers: { ...response.headers, ...headers } }
}
