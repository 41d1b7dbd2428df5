import type { Store, WriteResult } from '../../engine/storage/store.js'
import { type Call, LATER, MOST_BYTES, SERVER_TIMEOUT_MS } from './driver.js'

/** A read is answered like a write that lost. */
export type Answer = WriteResult | Promise<WriteResult> | typeof LATER

interface Queued {
  readonly call: Call
  readonly at: number
  resolve(result: WriteResult | Promise<WriteResult>): void
  reject(error: unknown): void
}

/** So many calls go at once if a lane is free, rather than at the end of the turn. */
const WORTH_A_LANE = 24
const MOST_CALLS = 512

/**
 * Group commit. Calls that arrive while a batch is under way form the next one, so there is one sync for many and
 * no timer. Nobody is answered before their batch has committed.
 */
export class Batcher {
  private queue: Queued[] = []
  private underWay = 0
  private scheduled: NodeJS.Immediate | undefined
  private onIdle: (() => void)[] = []

  /** With several `lanes`, this process works on one batch's answers while the server works on another. */
  constructor(
    private readonly lanes: number,
    private readonly commit: (calls: Call[]) => Promise<readonly Answer[]>,
  ) {}

  submit(call: Call): Promise<WriteResult> {
    return new Promise((resolve, reject) => {
      this.queue.push({ call, at: performance.now(), resolve, reject })
      this.schedule()
    })
  }

  async idle(): Promise<void> {
    if (this.underWay > 0 || this.queue.length > 0) await new Promise<void>((resolve) => this.onIdle.push(resolve))
  }

  private schedule(): void {
    if (this.underWay === this.lanes || this.queue.length === 0) return
    if (this.lanes > 1 && this.queue.length >= WORTH_A_LANE) return void this.send()
    // Whatever else this turn of the event loop brings joins the batch.
    this.scheduled ??= setImmediate(() => void this.send())
  }

  private async send(): Promise<void> {
    clearImmediate(this.scheduled)
    this.scheduled = undefined
    const batch = this.take()
    this.underWay++
    this.schedule()
    try {
      const answers = batch.length > 0 ? await this.commit(batch.map(({ call }) => call)) : []
      batch.forEach(({ call, resolve }, index) => {
        const answer = answers[index] as Answer
        resolve(answer === LATER ? this.submit({ id: call.id }) : answer)
      })
    } catch (error) {
      for (const { reject } of batch) reject(error)
    }
    this.underWay--
    this.schedule()
    if (this.underWay === 0 && this.queue.length === 0) for (const resolve of this.onIdle.splice(0)) resolve()
  }

  private take(): Queued[] {
    const batch: Queued[] = []
    const staleBefore = performance.now() - 2 * SERVER_TIMEOUT_MS
    let taken = 0
    let bytes = 0
    for (const queued of this.queue) {
      const size = queued.call.write?.body.length ?? 0
      // A very large row goes alone, so that a server's limit on a message fails no other call.
      if (batch.length === MOST_CALLS || (batch.length > 0 && bytes + size > MOST_BYTES)) break
      taken++
      // Behind a frozen server the queue would otherwise grow without end.
      if (queued.at < staleBefore) queued.reject(new Error('The store is not keeping up'))
      else {
        batch.push(queued)
        bytes += size
      }
    }
    this.queue = this.queue.slice(taken)
    return batch
  }
}

/** The three calls of a store that go through a batch. */
export function batched(submit: (call: Call) => Promise<WriteResult>): Pick<Store, 'insert' | 'swap' | 'get'> {
  return {
    insert: (write) => submit({ id: write, write }),
    swap: (write, expected) => submit({ id: write, write, expected }),
    async get(id) {
      const result = await submit({ id })
      return { now: result.now, row: result.written ? undefined : result.row }
    },
  }
}
