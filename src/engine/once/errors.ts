import type { Conclusion } from '../running/attempt.js'

const REFUSALS = {
  'different-request': [
    'IDEMPOTENCY_KEY_REUSED',
    'This key was used with a different input, or by another defined operation',
  ],
  'other-service': ['IDEMPOTENCY_OTHER_SERVICE', 'This key belongs to another service'],
  running: ['IDEMPOTENCY_IN_FLIGHT', 'Work with this key is still running: try again later'],
  unfinished: ['IDEMPOTENCY_IN_FLIGHT', 'Work with this key has not finished: try again to resume it'],
  waiting: ['IDEMPOTENCY_IN_FLIGHT', 'The operation is waiting, and goes on by itself: follow it with get()'],
  cancelled: ['IDEMPOTENCY_CANCELLED', 'This key was cancelled, and nothing runs under it again'],
  'not-cancellable': ['IDEMPOTENCY_NOT_CANCELLABLE', 'This key cannot be cancelled'],
  unknown: [
    'IDEMPOTENCY_CONFLICT',
    'Work with this key may have had its effect, and is held until it is settled: see `unavez keys show`',
  ],
  'steps-changed': [
    'IDEMPOTENCY_CONFLICT',
    "This key's steps were made by other code: roll the code back, and try again",
  ],
  completed: ['IDEMPOTENCY_CONFLICT', 'Work with this key is done, but its value is not stored'],
  unavailable: [
    'IDEMPOTENCY_STORE_UNAVAILABLE',
    'The store is unavailable, and this call had no effect: try again later',
  ],
  unreadable: ['IDEMPOTENCY_RECORD_UNREADABLE', 'This key is taken, but its record cannot be read'],
} as const

export type Refusal = keyof typeof REFUSALS

interface Details {
  readonly message?: string | undefined
  readonly paused?: boolean | undefined
  /** For an unknown key: whether a reconciler or a repeat may settle it. */
  readonly maySettle?: boolean | undefined
  readonly cause?: unknown
}

/** `once` has no value to give. It throws, so that a consumer cannot acknowledge the message by oversight. */
export class OnceError extends Error {
  override readonly name = 'OnceError'
  readonly code: (typeof REFUSALS)[Refusal][0]
  /** Whether trying again later can help. If not, a person or a change of code is needed, or the work is `done`. */
  readonly retryable: boolean
  /** The work is partly done and nothing is in doubt, so a later run goes on from there. */
  readonly paused: boolean
  /** The operation waits for a signal, a time or a batch, and needs no further call. */
  readonly waiting: boolean
  /** The work is finished and only its value is missing, so the message can be acknowledged. */
  readonly done: boolean

  /** @internal */
  constructor(
    refusal: Refusal,
    readonly key: string,
    { message, paused = false, maySettle = false, cause }: Details = {},
  ) {
    super(message ?? REFUSALS[refusal][1], cause === undefined ? {} : { cause })
    this.code = REFUSALS[refusal][0]
    this.retryable =
      refusal === 'unknown' ? maySettle : ['running', 'unfinished', 'waiting', 'unavailable'].includes(refusal)
    this.waiting = refusal === 'waiting'
    this.paused = paused && !this.waiting
    this.done = refusal === 'completed'
  }
}

/** Why a run's own value or error is not what its call gets. */
export function refusalFor({ held, withheld, saved }: Conclusion): Refusal {
  if (saved?.state === 'cancelled') return 'cancelled'
  if (withheld === 'waiting' && !saved?.cancel) return 'waiting'
  if (withheld === 'mismatch' || withheld === 'misuse') return 'steps-changed'
  if (withheld === 'undecided' || withheld === 'stale') return 'running'
  if (held === 'unknown') return 'unknown'
  return held === 'paused' || withheld === 'doubt' ? 'unfinished' : 'unavailable'
}
