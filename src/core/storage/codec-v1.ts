/**
 * Reads the text of a record of format 1, which version 0.1.0 wrote: `attempt (JSON) | newline | details (JSON)`.
 * That format kept some facts only in the history, so they are worked out from it here.
 */
import {
  type AttemptRecord,
  type Doubt,
  graceEndOf,
  type HistoryEntry,
  type KeyRecord,
  type State,
  type Terms,
} from '../model/record.js'

type PackedAttempt = [
  id: string,
  kind: Terms['kind'],
  service: string,
  route: string,
  leaseMs: number,
  timeoutMs: number,
  graceMs: number,
  retentionMs: number,
  transactional: 0 | 1,
  secretId: string,
]

interface Details extends Partial<Pick<KeyRecord, 'labels' | 'history' | 'pinned'>> {
  readonly asked?: KeyRecord['followUp']
}

export function decodeTextV1(text: string, state: State, claimedAt: number): Partial<KeyRecord> {
  const [attemptText, detailsText] = text.split('\n')
  const packed: PackedAttempt | undefined = attemptText ? JSON.parse(attemptText) : undefined
  const { labels = {}, history = [], pinned = false, asked }: Details = detailsText ? JSON.parse(detailsText) : {}
  const attempt = packed && attemptOf(packed, claimedAt)
  const lastWord = history.findLast(
    (entry) => entry.type === 'verdict' || (entry.type === 'contradiction' && entry.outcome === 'executed'),
  )
  return {
    service: packed?.[2] ?? '',
    attempt,
    doubt: state === 'unknown' && attempt ? doubtIn(history, attempt) : undefined,
    effectReported: state !== 'released' && lastWord?.type === 'contradiction',
    verdicts: history.flatMap((entry) =>
      entry.type === 'verdict' ? [{ attemptId: entry.attemptId ?? '', outcome: entry.outcome }] : [],
    ),
    followUp: asked,
    pinned,
    labels,
    history,
  }
}

function attemptOf(packed: PackedAttempt, startedAt: number): AttemptRecord {
  const [id, kind, , route, leaseMs, timeoutMs, graceMs, retentionMs, transactional, secretId] = packed
  const mode = transactional ? 'transaction' : 'whole'
  const timing = { leaseMs, timeoutMs, graceMs, retentionMs, repeatableMs: 0 }
  return { id, terms: { kind, route, mode, ...timing, secretId, queue: '' }, startedAt, continues: false, ended: false }
}

function doubtIn(history: readonly HistoryEntry[], attempt: AttemptRecord): Doubt {
  const holds = history.flatMap((entry) => (entry.type === 'unknown' && entry.attemptId === attempt.id ? [entry] : []))
  return {
    cause: holds.at(-1)?.cause ?? 'lease-lapsed',
    attemptId: attempt.id,
    since: holds[0]?.at ?? attempt.startedAt,
    graceEndsAt: graceEndOf(attempt),
  }
}
