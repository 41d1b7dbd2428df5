import { setTimeout as sleep } from 'node:timers/promises'

/** Runs `job` now, and again `everyMs` after each run. Returns what stops it and waits for the run under way. */
export function repeat(
  everyMs: number,
  job: (stopping: AbortSignal) => Promise<void>,
  onError: (error: Error) => void,
): () => Promise<void> {
  const stop = new AbortController()
  const loop = (async () => {
    while (!stop.signal.aborted) {
      await job(stop.signal).catch(onError)
      await sleep(everyMs, undefined, { signal: stop.signal }).catch(() => {})
    }
  })()
  return () => {
    stop.abort()
    return loop
  }
}
