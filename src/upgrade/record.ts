/**
 * Reads a record of format 1, which version 0.1.0 wrote, or of format 2, which version 0.2.0 wrote. All formats have the
 * same head. Each older one is turned into the next, and the record is written in today's at its next change.
 */
import { unstarted, wholeWork } from '../model/effects.js'
import { isContradicted } from '../model/overrides.js'
import {
  type Doubt,
  type Effect,
  type EffectTerms,
  type HistoryEntry,
  isOpen,
  type KeyRecord,
  type Rules,
  type Terms,
  UNLISTED,
} from '../model/record.js'

type Timing = [leaseMs: number, timeoutMs: number, graceMs: number, retentionMs: number]

type Attempt1 = [
  id: string,
  kind: Terms['kind'],
  service: string,
  route: string,
  ...Timing,
  transactional: 0 | 1,
  secretId: string,
]

type Attempt2 = [
  id: string,
  startedAt: number | null,
  continues: number,
  ended: number,
  kind: Terms['kind'],
  route: string,
  mode: 'whole' | 'transaction' | 'steps' | 'observed',
  ...Timing,
  repeatableMs: number,
  secretId: string,
  queue: string,
  retries: Terms['retries'] | null,
]

interface Details1 extends Partial<Pick<KeyRecord, 'labels' | 'history' | 'pinned'>> {
  readonly asked?: KeyRecord['followUp']
}

/** Bytes are given by their length, and follow the text. */
interface Details2 extends Partial<Omit<KeyRecord, 'input'>> {
  readonly input?: number
  readonly steps?: readonly Step2[]
  readonly overlap?: { readonly unheard: readonly string[]; readonly wasRejected: boolean }
}

interface Step2
  extends Omit<EffectTerms, 'kind' | 'reversal'>,
    Pick<Effect, 'state' | 'firstStartedAt' | 'wasFreed' | 'error'> {
  readonly attemptId: string
  readonly repeats: boolean
  readonly value?: number
}

interface Text2 {
  readonly service: string
  readonly attempt: Attempt2 | undefined
  readonly details: Details2
  readonly request: string | undefined
}

/** `blank` has the head and the row's own members. `take` gives the next so many bytes, or by default all the rest. */
export function upgradeRecord(
  format: 1 | 2,
  blank: KeyRecord,
  text: string,
  take: (length?: number) => Uint8Array | undefined,
): KeyRecord {
  const { service, attempt, details, request } = format === 1 ? textOfFormat1(text, blank) : textOfFormat2(text)
  const { input: inputLength = 0, steps = [], overlap, rules, ...same } = details
  const input = take(inputLength)
  const isMissingValue = details.doubt?.cause === 'value-not-stored'
  const effects = steps.map(({ attemptId, repeats, value = 0, ...step }): Effect => {
    const isUnsettled = step.state === 'running' || step.state === 'in-doubt'
    const starts = !isUnsettled ? [] : repeats || attemptId.startsWith('lost-') ? [UNLISTED, attemptId] : [attemptId]
    return {
      ...unstarted({ ...step, kind: 'step', reversal: 'none' }),
      ...step,
      starts,
      hadEffect: isMissingValue && isUnsettled,
      value: take(value),
    }
  })
  const history = details.history ?? []
  const record: KeyRecord = {
    ...blank,
    ...same,
    service,
    rules: blank.rules && ((rules as Rules | undefined) ?? blank.rules),
    attempt: attempt && attemptOf(attempt, blank.writtenAt),
    effects,
    hasOldStepIds: true,
    definition: attempt?.[14] ? { name: attempt[5], version: 1, isHandedOver: false } : undefined,
    input,
    payload: take(),
    request,
    isEventful: history.length > 0,
  }
  // These formats told of such an effect only in the history.
  const last = history.findLast(({ type }) => type === 'verdict' || type === 'freed')
  const wasExecuted = isContradicted(record) || (last?.type === 'verdict' && last.outcome === 'executed')
  if (!isOpen(record)) return record.state === 'completed' && wasExecuted ? { ...record, hadEffect: true } : record
  if (!attempt || record.attempt?.terms.resumable) return record
  const payload = overlap && !overlap.wasRejected ? undefined : record.payload
  return { ...record, effects: [wholeWorkOf(record, attempt, overlap)], payload }
}

/** These formats kept the facts of plain work's one effect in its attempt. */
function wholeWorkOf({ state }: KeyRecord, attempt: Attempt2, overlap: Details2['overlap']): Effect {
  const [id, , continues, , , , mode] = attempt
  const starts = overlap?.unheard ?? (continues ? [UNLISTED, id] : [id])
  const effect = unstarted(wholeWork(mode === 'transaction', attempt[11]), starts)
  return { ...effect, state: state === 'running' ? 'running' : 'in-doubt', wasRejected: overlap?.wasRejected ?? false }
}

function attemptOf(packed: Attempt2, writtenAt: number): KeyRecord['attempt'] {
  const [id, startedAt, continues, ended, kind, route, mode, ...rest] = packed
  const [leaseMs, timeoutMs, graceMs, retentionMs, , secretId, queue, retries] = rest
  const timing = { leaseMs, timeoutMs, graceMs, retentionMs }
  const way = { resumable: mode === 'steps', observed: mode === 'observed' }
  return {
    id,
    terms: { kind, route, ...way, ...timing, secretId, queue, retries: retries ?? undefined },
    startedAt: startedAt ?? writtenAt,
    continues: continues === 1,
    ended: ended === 1,
  }
}

/** `service | newline | attempt (JSON) | newline | details (JSON) | newline | method and path` */
function textOfFormat2(text: string): Text2 {
  const [service = '', attempt, details, request] = text.split('\n')
  return {
    service,
    attempt: attempt ? JSON.parse(attempt) : undefined,
    details: details ? JSON.parse(details) : {},
    request: request || undefined,
  }
}

/** `attempt (JSON) | newline | details (JSON)`. It kept some facts only in the history. */
function textOfFormat1(text: string, { state, claimedAt }: KeyRecord): Text2 {
  const [attemptText, detailsText] = text.split('\n')
  const packed: Attempt1 | undefined = attemptText ? JSON.parse(attemptText) : undefined
  const { labels = {}, history = [], pinned = false, asked }: Details1 = detailsText ? JSON.parse(detailsText) : {}
  const last = history.findLast(
    (entry) => entry.type === 'verdict' || (entry.type === 'contradiction' && entry.outcome === 'executed'),
  )
  const details: Details2 = {
    doubt: state === 'unknown' && packed ? doubtIn(history, packed, claimedAt) : undefined,
    effectReported: state !== 'released' && last?.type === 'contradiction',
    verdicts: history.flatMap((entry) =>
      entry.type === 'verdict' ? [{ attemptId: entry.attemptId ?? '', outcome: entry.outcome }] : [],
    ),
    followUp: asked,
    pinned,
    labels,
    history,
  }
  if (!packed) return { service: '', attempt: undefined, details, request: undefined }
  const [id, kind, service, route, leaseMs, timeoutMs, graceMs, retentionMs, transactional, secretId] = packed
  const timing: Timing = [leaseMs, timeoutMs, graceMs, retentionMs]
  const mode = transactional ? 'transaction' : 'whole'
  const attempt: Attempt2 = [id, claimedAt, 0, 0, kind, route, mode, ...timing, 0, secretId, '', null]
  return { service, attempt, details, request: undefined }
}

function doubtIn(
  history: readonly HistoryEntry[],
  [attemptId, , , , , timeoutMs, graceMs]: Attempt1,
  startedAt: number,
): Doubt {
  const holds = history.flatMap((entry) => (entry.type === 'unknown' && entry.attemptId === attemptId ? [entry] : []))
  const graceEndsAt = startedAt + timeoutMs + graceMs
  return { cause: holds.at(-1)?.cause ?? 'lease-lapsed', attemptId, since: holds[0]?.at ?? startedAt, graceEndsAt }
}
