import type { SharedResponse } from './shared-response.js'

/** Middleware in Koa's style: it awaits the rest of the chain, and leaves its answer on the context. */
export type Middleware<Context> = (context: Context, next: () => Promise<void>) => unknown

interface Onion<Context> {
  readonly context: Context
  readonly middleware: readonly Middleware<Context>[]
  /** What follows the guarded chain. */
  readonly next: () => Promise<unknown>
  /** The status that has been set on the context, if any. */
  status(): number | undefined
  /** Writes the context's answer to the response, once `work` has settled, as the framework does at the end. */
  respond(context: Context, work: Promise<void>): unknown
}

/**
 * Runs a chain inside the guard. The framework writes the answer as usual, after its outer middleware. If it has
 * answered already, because a timer did not wait for the handler, the late answer is written through `respond`.
 * That decides the key but is not stored, since it has missed the middleware, which may remove private fields.
 */
export async function runOnion<Context extends object>(held: SharedResponse, onion: Onion<Context>): Promise<void> {
  const { speakers, authorship } = held
  const works: Promise<void>[] = []
  let hasReturned = false

  function runFrom(index: number): Promise<void> {
    // Middleware that has refused the request may have freed the key, so nothing may run after it.
    if (hasReturned && !speakers.runningAfter(-1)) return Promise.resolve()
    const speaker = speakers.add()
    const middleware = onion.middleware[index]
    if (!middleware) authorship.answered(onion.status())
    const work = speaker.run(async () => {
      try {
        await (middleware ? middleware(speaker.view(onion.context), () => runFrom(index + 1)) : onion.next())
        if (!speaker.hasPassedOn) authorship.answered(onion.status())
      } catch (error) {
        if (!speaker.hasPassedOn) await held.threw(error)
        throw error
      } finally {
        if (speaker.hasPassedOn) held.run.storeNoResponse()
        speaker.isDone = true
      }
    })
    works[speaker.depth] = work
    return work
  }

  const respondLate = (work: Promise<void>): void => {
    held.run.storeNoResponse()
    const speaker = speakers.add()
    speaker.run(() => onion.respond(speaker.view(onion.context), work))
  }

  const whole = runFrom(0)
  await whole.catch(() => {})
  hasReturned = true
  const straggler = speakers.runningAfter(-1)
  if (straggler) void lastOf(straggler.depth).then(({ work }) => respondLate(work))
  else if (held.isOvertaken) return respondLate(whole)
  else held.handOver()
  return whole

  /** Waits until nothing is running, and gives the work that ended last. */
  async function lastOf(depth: number): Promise<{ work: Promise<void> }> {
    const work = works[depth] ?? whole
    await work.catch(() => {})
    const deeper = speakers.runningAfter(depth)
    return deeper ? lastOf(deeper.depth) : { work }
  }
}
