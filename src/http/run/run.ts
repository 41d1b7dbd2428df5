import type { TransactionOperation } from '../../engine/work/operation.js'
import type { Work } from '../../engine/work/work.js'
import type { Cause } from '../../model/record.js'
import { answerInstead, HELD } from '../answer/answers.js'
import type { Exchange } from '../exchange.js'
import { Intake, ResponseCopy, SMALL_BYTES } from '../memory/collector.js'
import type { ResponseHeaders, StoredResponse } from '../response.js'
import type { Author } from './outcome.js'

/** What the first caller gets: its own response with some headers more, or another in its place. */
export type Delivery = { readonly headers: ResponseHeaders | undefined } | { readonly instead: StoredResponse }

/** The rest of the flow, once the handler has answered. */
type Finish = (response: StoredResponse, author: Author) => Promise<Delivery>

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
  readonly #exchange: Exchange
  readonly #work: Work<Client>
  readonly #finish: Finish
  /** Set while a large response waits for its turn to be saved, and from then on. */
  #saving: Promise<void> | undefined

  /** @internal */
  constructor(exchange: Exchange, work: Work<Client>, finish: Finish) {
    this.operation = work.operation
    this.responseLimit = exchange.parts.engine.limits.responseBytes
    this.isGuarded = work.attempt.isGuarded
    this.isObserved = !this.isGuarded && !work.attempt.transaction
    this.#exchange = exchange
    this.#work = work
    this.#finish = finish
    work.attempt.onTimeout(() => exchange.room.timeOut())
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
    return new Intake(declared, this.responseLimit, (bytes) => this.#exchange.room.growResponse(bytes))
  }

  /** Where to copy an observed response. If it turns out too large, the key is completed with nothing to replay. */
  copy(): ResponseCopy {
    this.#exchange.copy ??= new ResponseCopy(this.responseLimit, (bytes) =>
      this.#exchange.room.growResponseIfFree(bytes),
    )
    return this.#exchange.copy
  }

  /** The response must not be replayed. It still decides the key, which then has nothing to return. */
  storeNoResponse(): void {
    this.#exchange.storesResponse = false
  }

  /** Saves the outcome. No byte may leave before this resolves. A body over the limit need not be whole. */
  finish(response: StoredResponse, author: Author): Promise<Delivery> {
    const { length } = response.body
    const save = (): Promise<Delivery> => this.#finish(response, author)
    if (this.#saving) return this.#saving.then(save)
    if (length <= SMALL_BYTES || !this.isGuarded) {
      this.#exchange.room.end()
      return save()
    }
    const saved = this.#exchange.room.saveResponse(length, save)
    this.#saving = saved.then(ignore, ignore)
    return saved
  }

  /** The work ended with no whole response. If its steps stopped it, this gives the answer that says why. */
  async fail(cause: Cause, error?: unknown): Promise<StoredResponse | undefined> {
    const { attempt } = this.#work
    this.#exchange.room.end()
    // The first ending counts, though a large one may still be waiting for its turn.
    if (this.#saving) await this.#saving
    const conclusion = await attempt.finish(this.#work.endingOfFailure(cause, error))
    return answerInstead(this.#exchange, attempt, conclusion, 500, error)
  }

  /** The work never started. */
  async cancel(): Promise<void> {
    this.#exchange.room.end()
    if (this.#saving) await this.#saving
    await this.#work.attempt.withdraw()
  }

  /**
   * No late response will come after all. The key stays as its timeout left it.
   * @internal
   */
  giveUp(): void {
    this.#exchange.room.end()
  }
}

function ignore(): void {}

/** A request that is let through. Its handler runs as for a safe method, and nothing watches its response. */
export class Pass<Client = unknown> {
  /** `operation` is for a handler that asks for one. Nothing records it. */
  constructor(readonly operation: TransactionOperation<Client>) {}
}
