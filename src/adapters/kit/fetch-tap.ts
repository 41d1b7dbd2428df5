import { nextTurn } from '../../fingerprint/paced.js'
import type { Run } from '../../http/run/run.js'
import type { Reader } from './fetch-body.js'

/** A body that is all there comes in a chunk or two. */
const MOST_READY_CHUNKS = 16

type Reading = Awaited<ReturnType<Reader['read']>>

/**
 * The body of an observed response, which leaves as it is made. `finish` gets its copy just before it ends. A body
 * that is all there stays in one piece, so that the server still states its length.
 */
export async function tapped(
  run: Run,
  reader: Reader,
  finish: (body: Uint8Array) => Promise<unknown>,
): Promise<BodyInit> {
  const copy = run.copy()
  const read = async (): Promise<Reading> => {
    const reading = await reader.read().catch(async (error) => {
      await run.fail('throw', error)
      throw error
    })
    if (reading.value) copy.add(Buffer.from(reading.value))
    return reading
  }

  const ready: Uint8Array[] = []
  const turn = nextTurn()
  let next = read()
  while (ready.length < MOST_READY_CHUNKS) {
    // A failure is left to the stream, where the caller would have met it with no guard.
    const reading = await Promise.race([next.catch(() => undefined), turn])
    if (!reading) break
    if (reading.done) return finish(copy.take()).then(() => Buffer.concat(ready) as BufferSource)
    ready.push(reading.value)
    next = read()
  }

  let isCancelled = false
  next.catch(() => {})
  return new ReadableStream({
    start(controller) {
      for (const chunk of ready) controller.enqueue(chunk)
    },
    async pull(controller) {
      const { done, value } = await next
      if (isCancelled) return
      if (done) return finish(copy.take()).then(() => void (isCancelled || controller.close()))
      controller.enqueue(value)
      next = read()
      next.catch(() => {})
    },
    async cancel(reason) {
      isCancelled = true
      await Promise.all([run.fail('connection-lost'), reader.cancel(reason)])
    },
  })
}
