import type { ServerResponse } from 'node:http'
import type { Paced } from '../fingerprint/paced.js'
import { Budget, type Hold, type Holder, SMALL_BYTES } from './budget.js'
import { watchReader } from './reader.js'
import { REFUSALS, type Refusal } from './refusals.js'
import type { StoredResponse } from './response.js'
import { nextTurn } from './turns.js'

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
