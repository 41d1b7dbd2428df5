import type { KeyId } from '../storage/store.js'

export type State = 'running' | 'completed' | 'unknown' | 'released'

/** What is known of the work's effect. */
export type Outcome = 'executed' | 'not-executed' | 'unknown'

export function isOutcome(value: unknown): value is Outcome {
  return value === 'executed' || value === 'not-executed' || value === 'unknown'
}

/** Why a key is unknown. An error's own text is never stored, since it may quote the request. */
export type Cause =
  | 'lease-lapsed'
  | 'timeout'
  | 'throw'
  | 'connection-lost'
  | 'declared'
  | 'hook-failed'
  | 'contradiction'
  | `status-${number}`

export type Labels = Readonly<Record<string, string>>

/** One claim on a key, with the terms it was made under, so that tools without the service's settings obey them. */
export interface AttemptTerms {
  readonly id: string
  readonly kind: 'http' | 'once'
  /** The name of the guard that claimed the key. Only its reconciler is asked about it. */
  readonly source: string
  readonly route: string
  readonly leaseMs: number
  readonly timeoutMs: number
  readonly graceMs: number
  readonly retentionMs: number
  /** The effect commits with the outcome or not at all. */
  readonly transactional: boolean
  /** Names the secret that the response must be encrypted with; empty for none. */
  readonly secretId: string
}

export type HistoryEntry = { readonly at: number; readonly attemptId?: string } & (
  | { readonly type: 'unknown'; readonly cause: Cause }
  | { readonly type: 'late-result' | 'contradiction'; readonly outcome: Outcome }
  | {
      readonly type: 'verdict'
      readonly outcome: Exclude<Outcome, 'unknown'>
      readonly by: string
      readonly reason: string
      readonly forced: boolean
    }
  | { readonly type: 'claimed-again' }
  | { readonly type: 'erased'; readonly by: string; readonly reason: string }
)

export interface KeyRecord extends KeyId {
  readonly state: State
  /** The hash of the request, in hex. */
  readonly fingerprint: string
  readonly operationId: string
  /** The latest attempt. A completed key has no more use for it. */
  readonly attempt: AttemptTerms | undefined
  /** A verdict once freed this key, so it keeps its request and operation id for life. */
  readonly pinned: boolean
  readonly labels: Labels
  readonly history: readonly HistoryEntry[]
  /** Packed, and perhaps encrypted. On an unknown key it is the saved error. */
  readonly response: Uint8Array | undefined
  /** How often a reconciler was asked, and when it may be asked next. */
  readonly asked: { readonly times: number; readonly notBefore: number } | undefined
  readonly revision: number
  readonly claimedAt: number
  readonly writtenAt: number
  readonly expiresAt: number
}

/** A record as stored, lapsed or expired though it may be, and the store's time when it was seen. */
export interface Snapshot {
  readonly now: number
  readonly record: KeyRecord | undefined
}

export function isOpen(record: KeyRecord): boolean {
  return record.state === 'running' || record.state === 'unknown'
}

/** Until then, the attempt's request may still be under way somewhere. */
export function graceEndsAt(record: KeyRecord, attempt: AttemptTerms): number {
  return record.claimedAt + attempt.timeoutMs + attempt.graceMs
}
