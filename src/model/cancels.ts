/** Calling an operation off: whether that may be done, and which undo comes next. `close` in `states.ts` ends the key. */
import { replaceEffect } from './effects.js'
import {
  type Cancel,
  type Effect,
  isOpen,
  type KeyRecord,
  openWait,
  stepsToUndo,
  UNREQUESTED,
  undoNameOf,
} from './record.js'
import { addHistory, close, pause } from './states.js'

/** `lost-writes`: it may have passed its point of no return in a run that the store has lost. */
export type CancelObjection = 'completed' | 'running' | 'not-defined' | 'no-return' | 'lost-writes'

/** The first effect that cannot be undone, and has not proved to have had no effect. */
export function pointOfNoReturn({ effects }: KeyRecord): Effect | undefined {
  return effects.find(({ reversal, state }) => reversal === 'none' && state !== 'no-effect')
}

/** What stands in the way of a cancel from outside, if anything. */
export function objectionToCancel(record: KeyRecord, undoes: boolean): CancelObjection | undefined {
  if (record.state === 'completed') return 'completed'
  if (!isOpen(record)) return undefined
  // A batch that has started all its items only looks at them when it runs.
  if (!undoes) return record.state === 'running' && !openWait(record)?.counts ? 'running' : undefined
  if (record.cancel) return undefined
  // A route that has come to no step may be about to hand its key over.
  if (!record.definition) return record.state === 'running' && record.effects.length === 0 ? 'running' : 'not-defined'
  if (pointOfNoReturn(record)) return 'no-return'
  return record.lostRun ? 'lost-writes' : undefined
}

/** There must be no objection. Undefined if the key has its cancel already. */
export function callOff(record: KeyRecord, cancel: Cancel, now: number): KeyRecord | undefined {
  if (record.state === 'cancelled' || (record.cancel && cancel.undoes)) return undefined
  const wait = openWait(record)
  const unwaited = wait && wait.kind !== 'batch' ? replaceEffect(record, withoutWait(wait)) : record
  const noted = addHistory({ ...unwaited, cancel }, { type: 'cancel', at: now, ...cancel })
  // Any request may be the one that was called off.
  if (record.state === 'released') return close({ ...noted, fingerprint: UNREQUESTED }, now)
  if (!cancel.undoes) return close(noted, now)
  const isHeld = record.state === 'unknown' && record.doubt?.cause !== 'keeps-failing'
  if (record.state === 'running' || isHeld) return noted
  return pause({ ...noted, followUp: undefined, restarts: 0 }, { cause: 'queued' }, now)
}

/** The step to undo next, and the place of its undo among the effects. */
export function nextUndo(record: KeyRecord): { readonly step: Effect; readonly position: number } | undefined {
  const step = stepsToUndo(record).at(-1)
  if (!step) return undefined
  const { effects } = record
  const wasTried = effects.at(-1)?.kind === 'undo' && effects.at(-1)?.name === undoNameOf(step.name)
  return { step, position: wasTried ? effects.length - 1 : effects.length }
}

function withoutWait(wait: Effect): Effect {
  return { ...wait, state: 'no-effect', wakesAt: undefined, value: undefined }
}
