/**
 * Waits, and the signals that end them. A signal is kept on the record until a run takes it, and a timeout is written
 * on the same record, so only one of the two can win.
 */
import { replaceEffect, unstarted } from './effects.js'
import {
  type Effect,
  type EffectTerms,
  hasStartedOver,
  type ItemCounts,
  isKeptSignal,
  type KeyRecord,
  openWait,
  type Signal,
  signalFor,
} from './record.js'
import { contradictSignal, DAY, missSignals } from './states.js'
import { doubtStep, mayHaveRunUnseen, withStep } from './steps.js'

/** So many signals can be kept at once. Of those that are settled, twice as many are remembered. */
export const MOST_SIGNALS = 100

/** What a run asks of a wait that it comes to for the first time. */
export interface WaitPlan {
  /** Takes the store's time. */
  wakesAt(now: number): number
  /** Sealed. */
  readonly meanwhile: Uint8Array | undefined
}

/** The move at `position` must be `start`. */
export function startWait(
  record: KeyRecord,
  position: number,
  terms: EffectTerms,
  plan: WaitPlan,
  now: number,
): KeyRecord {
  const times = { firstStartedAt: now, wakesAt: plan.wakesAt(now) }
  return withStep(record, position, { ...unstarted(terms), state: 'waiting', ...times, value: plan.meanwhile })
}

/** Ends the open wait, if its signal or its time has come. Undefined if it goes on. */
export function passWait(record: KeyRecord, now: number): KeyRecord | undefined {
  const wait = openWait(record)
  if (!wait || wait.kind === 'batch') return undefined
  const signal = signalFor(record, wait)
  if (signal) {
    const taken: Signal = { ...signal, fate: 'taken', operationId: record.operationId }
    return endWait({ ...record, signals: record.signals.with(record.signals.indexOf(signal), taken) }, wait, now)
  }
  if (now < (wait.wakesAt ?? 0)) return undefined
  // A signal may have come, and have been lost with the store's writes. Then the operation has gone another way.
  if (mayHaveLostSignal(record, wait)) return doubtStep(record, record.effects.length - 1, wait, now)
  return endWait(record, wait, now)
}

/** What a batch has seen of its items. */
export interface Look {
  /** Sealed. The ends of its items, if it has seen new ones. */
  readonly ends: Uint8Array | undefined
  readonly counts: ItemCounts
  readonly isFinished: boolean
  readonly tookMs: number
}

const SHORTEST_PAUSE_MS = 100
const LONGEST_PAUSE_MS = 60_000
/** Looking takes a small part of a batch's time, however many items it has. */
const PAUSE_FOR_EACH_MS = 3

/** A batch looks again soon while its items are ending, and seldom while they are not. */
export function recordLook(
  record: KeyRecord,
  { ends, counts, isFinished, tookMs }: Look,
  now: number,
): KeyRecord | undefined {
  const batch = openWait(record)
  if (batch?.kind !== 'batch') return undefined
  const endedAt = ends || isFinished ? now : batch.endedAt
  const quietMs = now - (endedAt ?? batch.firstStartedAt ?? now)
  const pauseMs = Math.min(Math.max(SHORTEST_PAUSE_MS, PAUSE_FOR_EACH_MS * tookMs, quietMs / 4), LONGEST_PAUSE_MS)
  const wakesAt = isFinished ? undefined : now + Math.ceil(pauseMs)
  const seen: Effect = {
    ...batch,
    state: isFinished ? 'done' : 'waiting',
    endedAt,
    counts,
    wakesAt,
    value: ends ?? batch.value,
  }
  return { ...replaceEffect(record, seen), followUp: undefined }
}

/** Its items have run, so the batch looks at them now. Undefined unless it is waiting for a later look. */
export function hurryLook(record: KeyRecord, now: number): KeyRecord | undefined {
  const batch = openWait(record)
  if (record.state !== 'waiting' || batch?.kind !== 'batch' || (batch.wakesAt ?? 0) <= now) return undefined
  return replaceEffect(record, { ...batch, wakesAt: now })
}

export type Receipt = 'delivered' | 'duplicate' | 'late' | 'conflicting' | 'too-many'

/** A signal as it is sent. `operationId` is the run that it is meant for, or empty for whichever has the key. */
export type Sent = Pick<Signal, 'name' | 'hash' | 'operationId' | 'echo' | 'queue' | 'value'>

/** What its sender is told, and the record to write, if that changes. */
export function receiveSignal(record: KeyRecord, sent: Sent, now: number): { receipt: Receipt; next?: KeyRecord } {
  const operationId = sent.operationId || record.operationId
  const isForThisRun = operationId === record.operationId
  const earlier = record.signals.filter(
    (one) => one.name === sent.name && (isKeptSignal(one) ? isForThisRun : one.operationId === operationId),
  )
  const same = earlier.find(({ hash }) => hash === sent.hash)
  if (same) return { receipt: same.fate === 'late' || same.fate === 'conflicting' ? same.fate : 'duplicate' }

  const refuse = (from: KeyRecord, fate: 'late' | 'conflicting'): ReturnType<typeof receiveSignal> => ({
    receipt: fate,
    next: contradictSignal(
      withSignal(from, { ...sent, operationId, at: now, fate, value: undefined }),
      sent.name,
      fate,
      now,
    ),
  })
  if (earlier.some(({ fate }) => fate !== 'late' && fate !== 'conflicting')) return refuse(record, 'conflicting')
  const hasEnded = record.state === 'completed' || record.cancel !== undefined || hasStartedOver(record)
  const wasReleased = record.state === 'released' && sent.operationId !== ''
  if (!isForThisRun || hasEnded || wasReleased) return refuse(record, 'late')

  const wait = record.effects.find(({ kind, name }) => kind === 'signal' && name === sent.name)
  if (wait?.state === 'done') return refuse(record, 'late')
  if (wait?.state === 'waiting' && now >= (wait.wakesAt ?? 0) && !mayHaveLostSignal(record, wait)) {
    // The timeout is written with this answer, so that nothing can give the wait more time afterwards.
    const timedOut = endWait(record, wait, now)
    return refuse(record.state === 'waiting' ? { ...timedOut, state: 'paused' } : timedOut, 'late')
  }
  if (record.signals.filter(isKeptSignal).length >= MOST_SIGNALS) return { receipt: 'too-many' }
  return { receipt: 'delivered', next: withSignal(record, { ...sent, at: now, fate: 'kept' }) }
}

/** Gives up the signals of a key that has had no operation for a day. Undefined if that time has not come. */
export function giveUpSignals(record: KeyRecord, now: number): KeyRecord | undefined {
  const missed = record.state === 'released' && missSignals(record, 'no-operation', now, ({ at }) => now >= at + DAY)
  return missed && missed !== record ? missed : undefined
}

/** This step is to have a new id. What came for its old one must not pass for the result of its next start. */
export function retireSignals(record: KeyRecord, step: string, now: number): KeyRecord {
  const isRetired = ({ echo, operationId }: Signal): boolean =>
    echo?.step === step && operationId === record.operationId
  const signals = record.signals.map((one): Signal => {
    if (!one.echo || !isRetired(one)) return one
    return { ...one, fate: 'late', operationId: one.echo.id, value: undefined }
  })
  return record.signals
    .filter((one) => isRetired(one) && isKeptSignal(one))
    .reduce<KeyRecord>((noted, { name }) => contradictSignal(noted, name, 'late', now), { ...record, signals })
}

function mayHaveLostSignal(record: KeyRecord, wait: Effect): boolean {
  return wait.kind === 'signal' && mayHaveRunUnseen(record, wait)
}

/** Passing a wait is progress, so the failures before it no longer count. */
function endWait(record: KeyRecord, wait: Effect, now: number): KeyRecord {
  const done: Effect = { ...wait, state: 'done', endedAt: now, wakesAt: undefined, value: undefined }
  return { ...replaceEffect(record, done), followUp: undefined }
}

function withSignal(record: KeyRecord, signal: Signal): KeyRecord {
  const signals = [...record.signals, signal]
  const oldest = signals.length > 3 * MOST_SIGNALS ? signals.findIndex(({ value }) => !value) : -1
  return { ...record, signals: oldest < 0 ? signals : signals.toSpliced(oldest, 1) }
}
