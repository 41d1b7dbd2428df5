/** What a step gives its handler, or why its run stops there, and how that shows in a trace. */
import type { ErrorKind, KeyRecord, Reason } from '../../model/record.js'
import { endSpan, inSpan, type Span } from '../tracing.js'

/** Why a run may start no more steps, and cannot end its operation. */
export interface Halt {
  readonly kind:
    | 'doubt' // A step is in doubt, and a later run may settle it.
    | 'unsettled' // A step was in doubt already, and has no option that could settle it.
    | 'mismatch' // The code does not match the recorded steps.
    | 'misuse' // The handler broke a rule of steps.
    | 'stale' // The attempt has timed out or ended, or another has the key.
    | 'waiting' // The operation has come to a wait that is not over.
    | 'cancelled' // The key has a cancel, so only undos may start.
    | 'yielded' // This process is to start no more steps, and another may go on at once.
    | 'store' // The store did not take a write.
    | 'undecided' // A step's commit may have landed, and the store cannot say.
  readonly reason: Reason
  readonly message: string
}

/** What a step gives its handler. */
export type StepAnswer =
  | { readonly kind: 'value'; readonly value: Uint8Array }
  | { readonly kind: 'error'; readonly error: ErrorKind | undefined; readonly thrown?: Uint8Array | undefined }
  | Halted

export type Halted = { readonly kind: 'halt'; readonly halt: Halt }

/** Nothing has failed, so no pause follows, and the run does not count. */
export const QUEUED: Reason = { cause: 'queued' }

export async function traceStep(
  span: Span,
  { name, claimed, route }: { name: string; claimed: KeyRecord; route: string },
  pass: () => Promise<StepAnswer>,
): Promise<StepAnswer> {
  const wasDone = claimed.effects.some((step) => step.name === name && step.state === 'done')
  let answer: StepAnswer | undefined
  try {
    answer = await inSpan(span.updateName(`unavez step ${name}`), pass)
    return answer
  } finally {
    endSpan(span, {
      about: claimed,
      route,
      attributes: { 'unavez.step': name, 'unavez.step.result': answer && resultOf(answer, wasDone) },
      failed: answer?.kind !== 'value' && !(answer?.kind === 'halt' && answer.halt.reason === QUEUED),
      error: answer?.kind === 'halt' ? answer.halt.reason.error : answer?.kind === 'error' ? answer.error : undefined,
    })
  }
}

function resultOf(answer: StepAnswer, wasDone: boolean): string {
  if (answer.kind === 'value') return wasDone ? 'recalled' : 'done'
  if (answer.kind === 'error') return 'no-effect'
  if (answer.halt.kind === 'waiting') return 'waiting'
  return answer.halt.kind === 'doubt' || answer.halt.kind === 'unsettled' ? 'in-doubt' : 'stopped'
}
