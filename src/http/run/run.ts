import type { Reception } from '../../engine/claiming/credentials.js'
import { kindOf } from '../../engine/events.js'
import type { Conclusion } from '../../engine/running/attempt.js'
import { SMALL_BYTES } from '../../engine/semaphore.js'
import type { TransactionOperation } from '../../engine/work/operation.js'
import type { Work } from '../../engine/work/work.js'
import type { Result } from '../../model/effects.js'
import { type Cause, isOutcome, type Outcome } from '../../model/record.js'
import { type Answers, HELD, provisionalHeaders } from '../answer/answers.js'
import { type Hosts, redirectMarks } from '../claim/claim.js'
import type { Exchange } from '../exchange.js'
import { Copy, Intake } from '../memory/collector.js'
import type { Room } from '../memory/memory.js'
import type { Classify, RoutePolicy } from '../policy.js'
import { isFinalRejection, outcomeOfStatus } from '../profiles.js'
import { MARKS, packResponse, type ResponseHeaders, type StoredResponse } from '../response.js'
import { mayEncloseFailure, outcomeOfEnclosed } from './enclosed-failures.js'
import { type Author, speaksForHandler } from './outcome.js'

/** What the first caller gets: its own response with some headers more, or another in its place. */
export type Delivery = { readonly headers: ResponseHeaders | undefined } | { readonly instead: StoredResponse }

/** What a run keeps of its request. */
interface Origin {
  readonly exchange: Exchange
  readonly url: string
  readonly hosts: Hosts
  /** The fingerprint that the request would have at another URL. */
  fingerprintAt(url: string): string
  readonly responseLimit: number
}

/** An outcome, and whose word it rests on. */
interface Judgement {
  readonly outcome: Outcome
  readonly cause: Cause
}

/** A request whose work may run. An adapter ends it with `finish`, `fail` or `cancel`; the first one counts. */
export class Run<Client = unknown> {
  readonly operation: TransactionOperation<Client>
  /** How much of a response is worth holding in memory. */
  readonly responseLimit: number
  /** False if the work runs whatever its key says. No header is then added to any answer, or taken from one. */
  readonly isGuarded: boolean
  /** The response leaves as it is made, and `finish` gets a copy of it. */
  readonly isObserved: boolean
  /** These are true private members, because an adapter may keep a run on a request that somebody logs. */
  readonly #work: Work<Client>
  readonly #policy: RoutePolicy
  readonly #answers: Answers
  readonly #room: Room
  readonly #origin: Origin
  #saving: Promise<void> | undefined
  #copy: Copy | undefined
  #storesResponse = true

  /** @internal */
  constructor(work: Work<Client>, policy: RoutePolicy, answers: Answers, room: Room, origin: Origin) {
    this.operation = work.operation
    this.responseLimit = origin.responseLimit
    this.isGuarded = work.attempt.isGuarded
    this.isObserved = !this.isGuarded && !work.attempt.transaction
    this.#work = work
    this.#policy = policy
    this.#answers = answers
    this.#room = room
    this.#origin = origin
    work.attempt.onTimeout(() => room.timeOut())
  }

  /** Whether the run has been given its ending. */
  get hasEnded(): boolean {
    return this.#work.attempt.hasEnded
  }

  /** Whether the attempt has run past its timeout. */
  get timedOut(): boolean {
    return this.#work.attempt.timedOut
  }

  /** The headers for an answer that other code gives while the work runs. */
  get marks(): ResponseHeaders {
    return this.isGuarded ? HELD : {}
  }

  /** Calls `listener` at the timeout, once the key is held. A run that has ended by then never calls it. */
  onTimeout(listener: () => void): void {
    this.#work.attempt.onTimeout((saved) => void saved.then(listener))
  }

  /** Says that the handler has just thrown, where its framework will answer that later. */
  noteThrow(): void {
    this.#work.attempt.transaction?.noteThrow()
  }

  /** Where to gather the response, whose Content-Length is `declared` if it has one. */
  intakeFor(declared?: unknown): Intake {
    return new Intake(declared, this.responseLimit, (bytes) => this.#room.grow(bytes))
  }

  /** Where to copy an observed response. If it turns out too large, the key is completed with nothing to replay. */
  copy(): Copy {
    this.#copy ??= new Copy(this.responseLimit, (bytes) => this.#room.growIfFree(bytes))
    return this.#copy
  }

  /** The response must not be replayed. It still decides the key, which then has nothing to return. */
  storeNoResponse(): void {
    this.#storesResponse = false
  }

  /** Saves the outcome. No byte may leave before this resolves. A body over the limit need not be whole. */
  finish(response: StoredResponse, author: Author): Promise<Delivery> {
    const { length } = response.body
    const save = (): Promise<Delivery> => this.#save(response, author)
    if (this.#saving) return this.#saving.then(save)
    if (length <= SMALL_BYTES || !this.isGuarded) {
      this.#room.end()
      return save()
    }
    const saved = this.#room.save(length, save)
    this.#saving = saved.then(ignore, ignore)
    return saved
  }

  /** The work ended with no whole response. If its steps stopped it, this gives the answer that says why. */
  async fail(cause: Cause, error?: unknown): Promise<StoredResponse | undefined> {
    const { attempt } = this.#work
    this.#room.end()
    // The first ending counts, though a large one may still be waiting for its turn.
    if (this.#saving) await this.#saving
    const conclusion = await attempt.finish(this.#work.endingOfFailure(cause, error))
    return this.#inPlaceOf({ status: 500, error }, conclusion)
  }

  /** The work never started. */
  async cancel(): Promise<void> {
    this.#room.end()
    if (this.#saving) await this.#saving
    await this.#work.attempt.withdraw()
  }

  /**
   * No late response will come after all. The key stays as its timeout left it.
   * @internal
   */
  giveUp(): void {
    this.#room.end()
  }

  async #save(response: StoredResponse, author: Author): Promise<Delivery> {
    const { attempt } = this.#work
    const { profile, classify } = this.#policy
    // No throw may commit half of a transaction. One that the work wrote nothing through counts for nothing.
    const isThrowInTransaction =
      author.by === 'error-handler' && attempt.transaction && (await attempt.transaction.isRollbackProof())
    const isHandlers = !isThrowInTransaction && speaksForHandler(author, response.status, profile)
    const classified = classify && (await this.#classify(classify, response))
    const enclosed = mayEncloseFailure(response, profile)
      ? await outcomeOfEnclosed(response, this.#origin.url, profile, this.responseLimit)
      : undefined
    const judgement = this.#judge(response, author, isHandlers, classified, enclosed)

    const ending = this.#endingOf(judgement, response, author, isHandlers)
    const conclusion = await attempt.finish(ending, receptionOf(response.status, judgement))
    const given = { status: response.status, error: author.by === 'error-handler' ? author.error : undefined }
    const instead = conclusion.withheld && (await this.#inPlaceOf(given, conclusion))
    if (instead) return { instead }
    // The key is completed, but this answer is not its result.
    if (judgement.outcome === 'executed' && !isHandlers) return { headers: this.marks }
    // A transaction has rolled back, and with it the mutations that this answer reports as done.
    if (enclosed === 'unknown' && judgement.outcome === 'unknown' && attempt.transaction) return { headers: this.marks }
    return { headers: provisionalHeaders(conclusion.held) }
  }

  async #inPlaceOf(
    given: { status: number; error: unknown },
    conclusion: Conclusion,
  ): Promise<StoredResponse | undefined> {
    const { attempt } = this.#work
    if (!attempt.isGuarded) return this.#answers.inPlaceOfUnguarded(conclusion)
    return this.#answers.inPlaceOf(this.#origin.exchange, given, conclusion, attempt.claimed)
  }

  /** The work's own word comes first, then a throw, then `classify`, then a failure inside a success, then the profile. */
  #judge(
    response: StoredResponse,
    author: Author,
    isHandlers: boolean,
    classified: Outcome | 'failed' | undefined,
    enclosed: Outcome | undefined,
  ): Judgement {
    const declared = this.#work.declaration.outcome ?? outcomeInHeader(response)
    if (classified === 'failed' && declared !== 'executed') return { outcome: 'unknown', cause: 'hook-failed' }
    if (declared) return { outcome: declared, cause: 'declared' }
    if (author.by === 'error-handler' && !author.unsure && this.#work.provesNoEffect(author.error)) {
      return { outcome: 'not-executed', cause: 'throw' }
    }
    const { attempt } = this.#work
    const isRepeat = !attempt.steps && attempt.claimed.attempt?.continues
    if (!isHandlers) return { outcome: 'unknown', cause: 'throw' }
    if (isOutcome(classified)) return { outcome: classified, cause: 'declared' }
    // GraphQL and tRPC have caught the throw, and have reported it in the body.
    if (enclosed === 'unknown') return { outcome: enclosed, cause: 'throw' }
    const outcome = (author.unsure ? undefined : enclosed) ?? outcomeOfStatus(this.#policy.profile, response.status)
    // A repeat may be rejected just because the first attempt paid, or is still paying.
    const isRejectedRepeat = response.status >= 400 && isRepeat
    return {
      outcome: outcome === 'executed' && isRejectedRepeat ? 'unknown' : outcome,
      cause: `status-${response.status}`,
    }
  }

  #endingOf({ outcome, cause }: Judgement, response: StoredResponse, author: Author, isHandlers: boolean): Result {
    const { profile } = this.#policy
    if (outcome === 'executed') {
      const payload = isHandlers ? this.#payloadOf(response) : undefined
      const isRejection = isHandlers && response.status >= 400
      return { outcome, payload, isRejection, hadEffect: (isRejection && cause === 'declared') || undefined }
    }
    const reason = { cause, error: author.by === 'error-handler' ? kindOf(author.error) : undefined }
    if (outcome === 'not-executed') {
      const spendsId = isHandlers && isFinalRejection(profile, response.status)
      const pins = response.headers['idempotency-paused'] !== undefined
      return { ...this.#work.endingOfNoEffect(reason), spendsId, pins }
    }
    // A saved 429 that was made of a throw, or that hides a doubt, would tell a retry that nothing had happened.
    const saysUnknown = outcomeOfStatus(profile, response.status) === 'unknown'
    return { outcome, reason, payload: saysUnknown ? this.#payloadOf(response) : undefined }
  }

  #payloadOf(response: StoredResponse): Uint8Array | undefined {
    if (!this.#storesResponse) return undefined
    if (response.body.length > this.responseLimit || this.#copy?.isWhole === false) return undefined
    const { exchange } = this.#origin
    const redirect = redirectMarks(response, this.#origin)
    const isNegotiated = exchange.acceptEncoding !== undefined && response.headers['content-encoding'] !== undefined
    if (redirect === undefined && !isNegotiated) return packResponse(response)
    const headers = { ...response.headers, ...redirect }
    if (isNegotiated) headers[MARKS.negotiated] = 'true'
    return packResponse({ ...response, headers })
  }

  async #classify(classify: Classify, response: StoredResponse): Promise<Outcome | 'failed' | undefined> {
    try {
      const outcome = await classify(response)
      if (outcome === undefined || isOutcome(outcome)) return outcome
      this.#work.fault('classify', 'classify returned something that is not an outcome')
    } catch (error) {
      this.#work.fault('classify', error)
    }
    return 'failed'
  }
}

function ignore(): void {}

/** An API can give any status but a success or a decline before it looks at the credential. */
function receptionOf(status: number, { cause }: Judgement): Reception {
  if (status < 300 || status === 402) return 'accepted'
  // A 409 may be a provider's "duplicate", and a redirect may follow a payment.
  return status >= 400 && status < 500 && status !== 409 && cause !== 'declared' ? 'rejected' : 'unclear'
}

/** A header that says something else is taken for a doubt. */
function outcomeInHeader({ headers }: StoredResponse): Outcome | undefined {
  const said = headers['idempotency-outcome']?.toString().trim().toLowerCase()
  return said === undefined || isOutcome(said) ? said : 'unknown'
}

/** A request that is let through. Its handler runs as for a safe method, and nothing watches its response. */
export class Pass<Client = unknown> {
  /** `operation` is for a handler that asks for one. Nothing records it. */
  constructor(readonly operation: TransactionOperation<Client>) {}
}
