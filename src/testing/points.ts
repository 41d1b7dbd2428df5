import { isWait, type KeyRecord, stepsOf } from '../model/record.js'

/** A write that takes an operation forward. */
type Boundary =
  | 'claim'
  | 'hand-over'
  | `start of ${string}`
  | `end of ${string}`
  | `signal ${string}`
  | 'cancel'
  | 'outcome'
  | 'answer'

/** At `before end of charge`, the step `charge` has had its effect, and its value is not yet saved. */
export type CrashPoint = `${'before' | 'after'} ${Boundary}`

export function checkCrashPoint(point: string): void {
  if (/^(before|after) (claim|hand-over|cancel|outcome|answer|(start of|end of|signal) .+)$/s.test(point)) return
  throw new RangeError(
    `${JSON.stringify(point)} is not a crash point: write "before" or "after", and then "claim", "hand-over", "start of STEP", "end of STEP", "signal NAME", "cancel", "outcome" or "answer"`,
  )
}

/** Undefined for any other write, such as a lease's renewal or a verdict. */
export function boundaryBetween(stored: KeyRecord | undefined, next: KeyRecord): Boundary | undefined {
  const isClaim = next.state === 'running' && next.attempt?.id !== stored?.attempt?.id
  if (isClaim) return stored?.state === 'running' && !stored.definition && next.definition ? 'hand-over' : 'claim'
  const signal = next.signals[stored?.signals.length ?? 0]
  if (signal) return `signal ${signal.name}`
  if (next.cancel && !stored?.cancel) return 'cancel'
  if (next.answer && !stored?.answer) return 'answer'
  if (stored?.state !== 'running') return undefined
  for (const [index, effect] of stepsOf(next).entries()) {
    const before = stored.effects[index]?.state
    const underWay = isWait(effect) ? 'waiting' : 'running'
    if (before !== underWay && effect.state === underWay) return `start of ${effect.name}`
    // A wait whose signal came early starts and ends in one write.
    const wasUnderWay = before === underWay || (isWait(effect) && before === undefined)
    if (wasUnderWay && effect.state !== underWay) return `end of ${effect.name}`
  }
  return next.state === 'running' ? undefined : 'outcome'
}
