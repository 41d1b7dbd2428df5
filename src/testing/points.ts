import { type KeyRecord, stepsOf } from '../model/record.js'

/** A write that takes an operation forward. */
type Boundary = 'claim' | `start of ${string}` | `end of ${string}` | 'outcome'

/** At `before end of charge`, the step `charge` has had its effect, and its value is not yet saved. */
export type CrashPoint = `${'before' | 'after'} ${Boundary}`

export function checkCrashPoint(point: string): void {
  if (/^(before|after) (claim|outcome|(start|end) of .+)$/s.test(point)) return
  throw new RangeError(
    `${JSON.stringify(point)} is not a crash point: write "before" or "after", and then "claim", "start of STEP", "end of STEP" or "outcome"`,
  )
}

/** Undefined for any other write, such as a lease's renewal or a verdict. */
export function boundaryBetween(stored: KeyRecord | undefined, next: KeyRecord): Boundary | undefined {
  const isClaim = next.state === 'running' && next.attempt?.id !== stored?.attempt?.id
  if (isClaim) return 'claim'
  if (stored?.state !== 'running') return undefined
  for (const [index, { name, state }] of stepsOf(next).entries()) {
    const wasRunning = stored.effects[index]?.state === 'running'
    if (wasRunning !== (state === 'running')) return wasRunning ? `end of ${name}` : `start of ${name}`
  }
  return next.state === 'running' ? undefined : 'outcome'
}
