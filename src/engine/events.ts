import type { Cause, ErrorKind, Outcome, SignalProblem } from '../model/record.js'
import type { KeyId } from './storage/store.js'

interface About extends KeyId {
  readonly operationId: string
}

export type StoreCall = 'insert' | 'swap' | 'get' | 'list' | 'purge' | 'begin' | 'commit'

/**
 * What failed. `steps` is code that does not match a key's recorded steps, `service` a key of another service, and
 * `route` a request that a whole app's guard could not cover.
 */
export type FaultSource =
  | 'store'
  | 'record'
  | 'lookup'
  | 'reconcile'
  | 'classify'
  | 'listener'
  | 'shutdown'
  | 'steps'
  | 'value'
  | 'transaction'
  | 'service'
  | 'route'
  | 'observe'

/**
 * What `enforce` has against a request. `ranTwice` is a duplicate, and `tooLarge` also a body that is too deep.
 * `unrecorded` is no fault of the caller's: its key could not be stored.
 */
export type Finding = 'noKey' | 'badKey' | 'reusedKey' | 'ranTwice' | 'noTenant' | 'tooLarge' | 'unrecorded'

/** No event carries a request, a response or a credential. */
export type UnavezEvent =
  /** An attempt owns the key, and its work is about to start. `continues` is true if the key was paused or unknown. */
  | ({ readonly type: 'claimed'; readonly route: string; readonly continues: boolean } & About)
  /** A step ran. One that only gives its recorded value again has no event. */
  | ({
      readonly type: 'step'
      readonly route: string
      readonly step: string
      readonly outcome: Outcome
      readonly durationMs: number
    } & About)
  /** The work ended or timed out. After a timeout, its late result is a second event. */
  | ({
      readonly type: 'finished'
      readonly route: string
      readonly outcome: Outcome | 'paused' | 'waiting' | 'cancelled'
      readonly cause: Cause | undefined
      readonly error: ErrorKind | undefined
      readonly durationMs: number
    } & About)
  /** Answered without running the work: `replayed`, or the code of a refusal. */
  | { readonly type: 'answered'; readonly route: string; readonly answer: string; readonly id: KeyId | undefined }
  /** A request was turned away at this limit, and its key was left as it was. */
  | { readonly type: 'limited'; readonly route: string; readonly limit: string }
  /** In observe or optional mode, a request ran that `enforce` would have stopped. */
  | { readonly type: 'let-through'; readonly route: string; readonly finding: Finding }
  /** The gateway passed on a POST or PATCH that had no key. */
  | { readonly type: 'unguarded'; readonly route: string }
  /** The gateway has stopped claiming keys because its upstream is down, or has resumed. */
  | { readonly type: 'upstream'; readonly isDown: boolean }
  | ({
      readonly type: 'verdict'
      readonly outcome: Outcome
      readonly by: string
      readonly forced: boolean
      readonly step: string | undefined
    } & About)
  /** A late result says the opposite of a verdict, so money may have moved twice. Or the signal `step` has a `problem`. */
  | ({
      readonly type: 'contradiction'
      readonly outcome: Outcome
      readonly step: string | undefined
      readonly problem?: SignalProblem
    } & About)
  /** A signal was sent to a defined operation, and its sender was told this. */
  | ({
      readonly type: 'signal'
      readonly route: string
      readonly name: string
      readonly receipt: 'delivered' | 'duplicate' | 'late' | 'conflicting'
    } & About)
  /** A cancel from outside was stored. */
  | ({ readonly type: 'cancel'; readonly by: string; readonly undoes: boolean } & About)
  | {
      readonly type: 'store-call'
      readonly call: StoreCall
      readonly durationMs: number
      readonly ok: boolean
    }
  | {
      readonly type: 'fault'
      readonly source: FaultSource
      readonly message: string
      readonly id: KeyId | undefined
    }

export type Listener = (event: UnavezEvent) => void

/** The part of pino's interface that unavez uses. */
export interface Logger {
  info(fields: object, message: string): void
  warn(fields: object, message: string): void
  error(fields: object, message: string): void
}

const toStandardError = (level: string) => (fields: object, msg: string) =>
  console.error(JSON.stringify({ level, time: Date.now(), name: 'unavez', ...fields, msg }))

export const defaultLogger: Logger = { info() {}, warn: toStandardError('warn'), error: toStandardError('error') }

/** Hands each event to the listeners, and logs those that a person should see. */
export class Events {
  private readonly listeners = new Set<Listener>()
  private storeFaultLoggedAt = Number.NEGATIVE_INFINITY

  constructor(
    private readonly now: () => number,
    private readonly logger: Logger = defaultLogger,
  ) {}

  subscribe(listener: Listener): () => void {
    this.listeners.add(listener)
    return () => this.listeners.delete(listener)
  }

  emit(event: UnavezEvent): void {
    for (const listener of this.listeners) {
      try {
        const result: unknown = listener(event)
        if (result instanceof Promise) result.catch(this.listenerFailed)
      } catch (error) {
        this.listenerFailed(error)
      }
    }
    this.log(event)
  }

  fault(source: FaultSource, error: unknown, id?: KeyId): void {
    // `classify` sees the response, and a parser's error quotes its input.
    const message = source === 'classify' && error instanceof Error ? error.name : messageOf(error)
    this.emit({ type: 'fault', source, message, id: id && { tenant: id.tenant, key: id.key } })
  }

  /** Warns of code that may be wrong, where nothing has failed. */
  advise(message: string): void {
    this.logger.warn({}, message)
  }

  private readonly listenerFailed = (error: unknown): void =>
    this.log({ type: 'fault', source: 'listener', message: messageOf(error), id: undefined })

  private log(event: UnavezEvent): void {
    if (event.type === 'contradiction')
      this.logger.error(event, event.problem ? 'a signal reached no wait' : 'a late result contradicts a verdict')
    else if (event.type === 'cancel') this.logger.info(event, 'key cancelled')
    else if (event.type === 'verdict') this.logger.info(event, 'key settled')
    else if (event.type === 'finished' && event.outcome === 'unknown') this.logger.warn(event, 'key held as unknown')
    else if (event.type === 'finished' && event.outcome === 'paused' && event.cause !== 'queued')
      this.logger.warn(event, 'key paused')
    else if (event.type === 'fault') {
      if (event.source === 'store') {
        // An outage fails every call; one line a second tells of it.
        if (this.now() - this.storeFaultLoggedAt < 1000) return
        this.storeFaultLoggedAt = this.now()
      }
      this.logger.error(event, `${event.source} fault`)
    }
  }
}

export function messageOf(error: unknown): string {
  if (error instanceof AggregateError && !error.message) return messageOf(error.errors[0])
  return error instanceof Error ? error.message : String(error)
}

/** An error's class and code. Text that could be anything else, such as a part of the request, is left out. */
export function kindOf(error: unknown): ErrorKind {
  if (!(error instanceof Error)) return { name: typeof error }
  const asWord = (text: unknown): string | undefined =>
    /^[A-Za-z_][\w.-]{0,63}$/.test(`${text ?? ''}`) ? `${text}` : undefined
  const codeOf = (from: unknown): string | undefined => {
    const code = (from as { code?: unknown } | null | undefined)?.code
    // Databases have short codes that start with a digit, such as 23505 and 40P01.
    if (typeof code !== 'string' && typeof code !== 'number') return undefined
    return /^\w{1,5}$/.test(`${code}`) ? `${code}` : asWord(code)
  }
  const name = asWord(error.name === 'Error' ? error.constructor.name : String(error.name)) ?? 'Error'
  // `fetch` keeps the code of a failed connection in the cause.
  const code = codeOf(error) ?? codeOf(error.cause)
  return code === undefined ? { name } : { name, code }
}
