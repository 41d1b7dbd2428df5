import { EventEmitter } from 'node:events'
import type { Server, ServerResponse } from 'node:http'
import { Duplex } from 'node:stream'
import { Budget, type Hold, type Holder, SMALL_BYTES } from '../../engine/semaphore.js'
import { nextTurn, type Paced } from '../../fingerprint/paced.js'
import { REFUSALS, type Refusal } from '../answer/refusals.js'
import type { StoredResponse } from '../response.js'

const MIB = 1024 * 1024
const TURN_MS = 4

/** A stored response that is in memory for the retries that are being sent it. */
interface Copy {
  readonly hold: Hold
  readonly response: Promise<StoredResponse | 'busy'>
  readonly hurries: Set<() => void>
  users: number
}

/** The memory that one guard spends on large requests and responses. */
export class Memory {
  readonly budget: Budget
  /** The answer to a request that gets no room. */
  readonly busy: Refusal
  /** Comparing a body takes several times its size, and so does saving one. Only a few are at it at once. */
  private readonly comparing = new Budget(12 * MIB)
  private readonly saving = new Budget(64 * MIB)
  private readonly copies = new Map<string, Copy>()

  constructor(
    limit: number,
    private readonly sendTimeoutMs: number,
    busyCode: string | undefined,
  ) {
    this.busy = REFUSALS.busy(limit, busyCode)
    this.budget = new Budget(limit)
  }

  /** Runs work on a body of this size. Short work is done at once, and the rest in turns with other requests. */
  pace<Result>(holder: Holder, bytes: number, work: Paced<Result>): Result | Promise<Result> {
    const first = work.next()
    return first.done ? first.value : within(this.comparing, holder, bytes, () => inTurns(work))
  }

  /** Runs the save of a large response, when its turn has come. */
  save<Result>(holder: Holder, bytes: number, save: () => Promise<Result>): Promise<Result> {
    return within(this.saving, holder, bytes, save)
  }

  /** Keeps the hold until the caller has its answer. */
  holdUntilSent(hold: Hold, res: ServerResponse | undefined): void {
    hold.onPressure = watchReader(res, this.sendTimeoutMs, () => hold.release())
    // A response may be waiting already.
    this.budget.review()
  }

  /** The response that `make` gives, of which all who ask by one name at one time get one copy. */
  async share(
    name: string,
    holder: Holder,
    bytes: number,
    res: ServerResponse | undefined,
    make: (hold: Hold) => Promise<StoredResponse | 'busy'>,
  ): Promise<StoredResponse | 'busy'> {
    const copy = this.copies.get(name) ?? this.newCopy(holder, bytes, make)
    this.copies.set(name, copy)
    copy.users++
    let hurry: (() => void) | undefined
    const leave = (): void => {
      if (hurry) copy.hurries.delete(hurry)
      if (--copy.users > 0) return
      this.copies.delete(name)
      copy.hold.release()
    }
    const response = await copy.response.catch((error) => {
      leave()
      throw error
    })
    hurry = watchReader(
      response !== 'busy' && response.body.length > SMALL_BYTES ? res : undefined,
      this.sendTimeoutMs,
      leave,
    )
    if (hurry) copy.hurries.add(hurry)
    return response
  }

  private newCopy(holder: Holder, bytes: number, make: (hold: Hold) => Promise<StoredResponse | 'busy'>): Copy {
    const hold = this.budget.holdFor(holder)
    const hurries = new Set<() => void>()
    hold.onPressure = () => {
      for (const hurry of hurries) hurry()
    }
    const load = async (): Promise<StoredResponse | 'busy'> => {
      if (bytes > SMALL_BYTES && !(await hold.ask(bytes))) return 'busy'
      const response = await make(hold)
      if (response !== 'busy') hold.set(response.body.length)
      return response
    }
    return { hold, hurries, response: load(), users: 0 }
  }
}

async function within<Result>(
  lane: Budget,
  holder: Holder,
  bytes: number,
  run: () => Promise<Result>,
): Promise<Result> {
  const hold = lane.holdFor(holder)
  await hold.insist(bytes)
  try {
    return await run()
  } finally {
    hold.release()
  }
}

async function inTurns<Result>(work: Paced<Result>): Promise<Result> {
  for (;;) {
    await nextTurn()
    const until = performance.now() + TURN_MS
    do {
      const step = work.next()
      if (step.done) return step.value
    } while (performance.now() < until)
  }
}

/** Responses that come after their timeout have no reader, so they need not queue behind their tenant's readers. */
const LATE: Holder = { name: '' }

/** The memory of one run: its request until the work ends, and its response until that has left. */
export class Room {
  private response: Hold | undefined
  private isLate = false
  private hasEnded = false

  constructor(
    private readonly memory: Memory,
    private readonly holder: Holder,
    private readonly request: Hold,
    private readonly res: ServerResponse | undefined,
  ) {}

  /** Room for the response to grow to this size. It is never refused. */
  grow(bytes: number): true | Promise<true> {
    if (this.hasEnded) return true
    const hold = this.responseHold()
    const granted = hold.insist(bytes)
    return typeof granted === 'boolean' || granted.then((isGranted) => isGranted || this.grow(bytes))
  }

  /** The same, for a response that does not wait. False if there is none. */
  growIfFree(bytes: number): boolean {
    return !this.hasEnded && this.responseHold().takeIfFree(bytes)
  }

  /** Saves a large response in its turn, and counts it until it has left. */
  async save<Result>(bytes: number, save: () => Promise<Result>): Promise<Result> {
    if (this.hasEnded) return save()
    const hold = this.responseHold()
    this.response = undefined
    this.end()
    hold.set(bytes)
    try {
      return await this.memory.save(this.holder, bytes, save)
    } finally {
      this.memory.holdUntilSent(hold, this.res)
    }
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

  private release(): void {
    this.request.release()
    this.response?.release()
    this.response = undefined
  }

  private responseHold(): Hold {
    this.response ??= this.memory.budget.holdFor(this.isLate ? LATE : this.holder)
    return this.response
  }
}

/** What a reader gets in place of its usual time, while a response that cannot be refused waits for its room. */
const HURRIED_MS = 1000

/** A socket, or an HTTP/2 stream. */
type Connection = Duplex & { readonly server?: Server; setTimeout(ms: number): unknown }

/**
 * Calls `done` when the answer has left, or its caller has. A caller that takes nothing for `patienceMs` is cut off:
 * Node's timer counts any progress of a write as activity. Returns what shortens that time.
 */
export function watchReader(
  res: ServerResponse | undefined,
  patienceMs: number,
  done: () => void,
): (() => void) | undefined {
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
function connectionOf(res: ServerResponse): Connection | undefined {
  const { stream, socket } = (res.req ?? {}) as { stream?: unknown; socket?: unknown }
  const connection = stream ?? socket
  return connection instanceof Duplex && 'setTimeout' in connection ? (connection as Connection) : undefined
}
