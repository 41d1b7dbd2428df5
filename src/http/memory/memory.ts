/** What a guard keeps in memory of large requests and responses, and for how long. */
import { EventEmitter } from 'node:events'
import { Duplex } from 'node:stream'
import { type Hold, type Holder, Semaphore } from '../../engine/semaphore.js'
import { inTurns, type Paced } from '../../fingerprint/paced.js'
import { REFUSALS, type Refusal } from '../answer/refusals.js'
import type { NodeResponse, StoredResponse } from '../response.js'
import { type MakeRoom, SMALL_BYTES } from './collector.js'

const MIB = 1024 * 1024

/** Each connection that is being sent a large body can take megabytes in a turn, for which all other requests wait. */
const MOST_SENT_AT_ONCE = 16

/** Loads a stored response as a retry gets it. It may ask for more room, to decode it. */
type LoadReplay = (makeRoom: MakeRoom) => Promise<StoredResponse | 'busy'>

/** A stored response that is in memory for the retries that are being sent it. */
interface SharedReplay {
  readonly hold: Hold
  readonly response: Promise<StoredResponse | 'busy'>
  /** Its retries take turns to be sent it. */
  readonly sending: Semaphore
  /** The turn of each retry. Pressure on one shortens the time that its caller has to read. */
  readonly readers: Set<Hold>
}

/** The memory of one guard. */
export class Memory {
  /** The bodies that are in memory. */
  readonly budget: Semaphore
  /** Comparing a body takes several times its size, and so does saving one. They are apart, since a save can hang. */
  readonly comparing = new Semaphore(12 * MIB)
  readonly saving = new Semaphore(64 * MIB)
  /** The answer to a request that gets no room. */
  readonly busy: Refusal
  readonly replays = new Map<string, SharedReplay>()

  constructor(
    limit: number,
    readonly sendTimeoutMs: number,
    busyCode: string | undefined,
  ) {
    this.busy = REFUSALS.busy(limit, busyCode)
    this.budget = new Semaphore(limit)
  }
}

/** Responses that come after their timeout have no reader, so they need not queue behind their tenant's readers. */
const LATE: Holder = { name: '' }

/**
 * The memory of one request: its body until the work ends, and its answer until that has left. Each gets a hold only
 * once it turns out to be large.
 */
export class Room {
  private response: Hold | undefined
  private isLate = false
  private hasEnded = false

  /** `request` is given for a body that was read before its tenant was known. */
  constructor(
    private readonly memory: Memory,
    private readonly holder: Holder,
    private readonly res: NodeResponse | undefined,
    private request: Hold | undefined,
  ) {}

  /** Whether the body may be read. Even a small one waits while its tenant is overdrawn. */
  admitRequest(declared: number, isPatient: boolean): boolean | Promise<boolean> {
    if (declared > SMALL_BYTES) return this.growRequest(declared, isPatient)
    return !this.memory.budget.isOverdrawnBy(this.holder) || this.growRequest(1, isPatient)
  }

  growRequest(bytes: number, isPatient: boolean): boolean | Promise<boolean> {
    return isPatient ? this.requestHold().ask(bytes) : this.requestHold().takeIfFree(bytes)
  }

  /** The body has been read, and takes so much. */
  keepRequest(bytes: number): void {
    if (bytes > SMALL_BYTES) this.requestHold().set(bytes)
    else this.releaseRequest()
  }

  releaseRequest(): void {
    this.request?.release()
  }

  /** Runs work on a body of this size. Short work is done at once, and the rest in turns with other requests. */
  pace<Result>(bytes: number, work: Paced<Result>): Result | Promise<Result> {
    const first = work.next()
    return first.done ? first.value : this.memory.comparing.run(this.holder, bytes, () => inTurns(work))
  }

  /** Room for the response to grow to this size. It is never refused. */
  growResponse(bytes: number): true | Promise<true> {
    if (this.hasEnded) return true
    const granted = this.responseHold().waitForBytes(bytes)
    return typeof granted === 'boolean' || granted.then((isGranted) => isGranted || this.growResponse(bytes))
  }

  /** The same, for a response that does not wait. False if there is none. */
  growResponseIfFree(bytes: number): boolean {
    return !this.hasEnded && this.responseHold().takeIfFree(bytes)
  }

  /** Saves a large response in its turn, and counts it until it has left. */
  async saveResponse<Result>(bytes: number, save: () => Promise<Result>): Promise<Result> {
    if (this.hasEnded) return save()
    const { budget, saving, sendTimeoutMs } = this.memory
    const hold = this.responseHold()
    this.response = undefined
    this.end()
    hold.set(bytes)
    try {
      return await saving.run(this.holder, bytes, save)
    } finally {
      hold.onPressure = watchReader(this.res, sendTimeoutMs, () => hold.release())
      // Another response may be waiting already.
      budget.review()
    }
  }

  /** The response that `load` gives, of which all who ask by one name at one time get one copy. */
  async shareReplay(name: string, bytes: number, load: LoadReplay): Promise<StoredResponse | 'busy'> {
    const { replays, sendTimeoutMs } = this.memory
    const shared = replays.get(name) ?? this.newReplay(bytes, load)
    const reader = shared.sending.holdFor(this.holder)
    replays.set(name, shared)
    shared.readers.add(reader)
    const leave = (): void => {
      reader.release()
      shared.readers.delete(reader)
      if (shared.readers.size > 0) return
      replays.delete(name)
      shared.hold.release()
    }
    const response = await shared.response.catch((error) => {
      leave()
      throw error
    })
    if (response === 'busy' || response.body.length <= SMALL_BYTES) {
      leave()
      return response
    }
    await reader.waitForBytes(1)
    reader.onPressure = watchReader(this.res, sendTimeoutMs, leave)
    // Another retry may be waiting already.
    shared.sending.review()
    return response
  }

  /** A handler may never end, so its room is given back at its timeout. */
  timeOut(): void {
    this.isLate = true
    this.release()
  }

  end(): void {
    this.hasEnded = true
    this.release()
  }

  /** Room is found before the response is loaded. */
  private newReplay(bytes: number, load: LoadReplay): SharedReplay {
    const hold = this.memory.budget.holdFor(this.holder)
    const readers: SharedReplay['readers'] = new Set()
    hold.onPressure = () => {
      for (const reader of readers) reader.onPressure?.()
    }
    const loadWithRoom = async (): Promise<StoredResponse | 'busy'> => {
      if (bytes > SMALL_BYTES && !(await hold.ask(bytes))) return 'busy'
      const response = await load((more) => hold.ask(more))
      if (response !== 'busy') hold.set(response.body.length)
      return response
    }
    return { hold, readers, sending: new Semaphore(MOST_SENT_AT_ONCE, 'all'), response: loadWithRoom() }
  }

  private release(): void {
    this.releaseRequest()
    this.response?.release()
    this.response = undefined
  }

  private requestHold(): Hold {
    this.request ??= this.memory.budget.holdFor(this.holder)
    return this.request
  }

  private responseHold(): Hold {
    this.response ??= this.memory.budget.holdFor(this.isLate ? LATE : this.holder)
    return this.response
  }
}

/** What a reader gets in place of its usual time, while a response that cannot be refused waits for its room. */
const HURRIED_MS = 1000

/** A socket, or an HTTP/2 stream. */
type Connection = Duplex & { readonly server?: { readonly timeout: number }; setTimeout(ms: number): unknown }

/**
 * Calls `done` when the answer has left, or its caller has. A caller that takes nothing for `patienceMs` is cut off:
 * Node's timer counts any progress of a write as activity. Returns what shortens that time.
 */
function watchReader(res: NodeResponse | undefined, patienceMs: number, done: () => void): (() => void) | undefined {
  const connection = res && connectionOf(res)
  // An adapter may have led the response's own members to the handler's draft, so those of its class are used.
  const { prependListener, removeListener } = EventEmitter.prototype
  // If other code has answered already, this answer will never be sent.
  if (!connection || connection.destroyed || Reflect.get(Object.getPrototypeOf(res), 'headersSent', res)) {
    return void done()
  }
  let timeoutMs = patienceMs
  const startTimer = (): void => void connection.setTimeout(timeoutMs)
  // With nothing left to write, it is the answer that is slow, and not its reader.
  const cut = (): void => void (connection.writableLength > 0 && connection.destroy())
  const end = (): void => {
    for (const [event, listener] of listeners) removeListener.call(res, event, listener)
    connection.off('close', end)
    timeoutMs = 0
    if (!connection.destroyed) connection.setTimeout(connection.server?.timeout ?? 0)
    done()
  }
  // These go before Node's own listener, which starts the connection's idle timer at the finish.
  const listeners = Object.entries({ finish: end, timeout: cut, socket: startTimer })
  for (const [event, listener] of listeners) prependListener.call(res, event, listener)
  // A response that waits behind another on its connection hears nothing of the connection's end.
  connection.setMaxListeners(0).on('close', end)
  startTimer()
  return () => {
    if (timeoutMs <= HURRIED_MS) return
    timeoutMs = HURRIED_MS
    startTimer()
  }
}

/** Undefined for a response that a test or a serverless platform made up. */
function connectionOf(res: NodeResponse): Connection | undefined {
  const { stream, socket } = (res.req ?? {}) as { stream?: unknown; socket?: unknown }
  const connection = stream ?? socket
  return connection instanceof Duplex && 'setTimeout' in connection ? (connection as Connection) : undefined
}
