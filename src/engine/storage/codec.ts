/**
 * A record as the body of a row. Format 3:
 *
 *     checksum 4 | format 1 | state 1 | fingerprint method 1 | fingerprint 20 | operation id 16 |
 *     service | newline | attempt (JSON) | newline | effects (JSON, with commas between) | newline | details (JSON) | newline |
 *     method and path | NUL | input | each step's value | each signal's value | payload | answer
 *
 * Most completed keys have no attempt, effects or details. No part of the text holds a newline or a NUL.
 */
import { crc32 } from 'node:zlib'
import { asBuffer, uuidOf, writeHex } from '../../model/bytes.js'
import { afterLeap, afterLoss, afterOutage } from '../../model/incidents.js'
import { brokenInvariant } from '../../model/invariants.js'
import {
  type AttemptRecord,
  EFFECT_KINDS,
  EFFECT_STATES,
  type Effect,
  type ErrorKind,
  type KeyRecord,
  REVERSALS,
  type Rules,
  type Signal,
  STATES,
  type Terms,
  type Trace,
  WHOLE,
} from '../../model/record.js'
import { upgradeRecord } from '../../upgrade/record.js'
import type { Row } from './store.js'
import { UnreadableRecordError } from './store.js'

const FORMAT = 3
export const AT = { format: 4, state: 5, method: 6, fingerprint: 7, operationId: 27, text: 43 } as const

/** Method 1 is that of version 0.1.0, which did not store its rules. A record keeps the method that it was hashed by. */
export const METHOD = { withoutRules: 1, withRules: 2 } as const
const NONE: readonly never[] = []
const PLAIN_RULES: Rules = { naming: '', ignore: [] }

/** Positional, since every claim writes one. */
type PackedAttempt = [
  id: string,
  /** Null for the moment of the write, so that the store dates a claim and the claimant's clock never counts. */
  startedAt: number | null,
  flags: number,
  kind: Terms['kind'],
  route: string,
  leaseMs: number,
  timeoutMs: number,
  graceMs: number,
  retentionMs: number,
  secretId: string,
  queue: string,
  retries: Terms['retries'] | null,
]

/** Bytes are given by their length, and follow the text. */
type PackedEffect = [
  name: string,
  state: number,
  /** Null for one start, by the record's own attempt. */
  starts: readonly string[] | null,
  flags: number,
  repeatableMs: number,
  firstStartedAt?: number | undefined | null,
  value?: number,
  inputHash?: string | undefined | null,
  error?: ErrorKind | undefined | null,
  kind?: number,
  reversal?: number,
  endedAt?: number | undefined | null,
  rest?: Partial<Pick<Effect, 'reference' | 'renewals' | 'needsNewId' | 'wakesAt' | 'counts'>>,
]

type PackedTrace = [
  name: string,
  kind: number,
  state: number,
  startedAt: number,
  endedAt: number | undefined | null,
  /** It has an operation id only if that is not the record's. */
  rest?: Partial<Pick<Trace, 'operationId' | 'reference' | 'renewals' | 'counts'>>,
]

/** The members that most records leave at their defaults. */
interface Details extends Partial<Omit<KeyRecord, 'input' | 'answer' | 'trail' | 'signals'>> {
  readonly input?: number
  readonly answer?: number
  readonly trail?: readonly PackedTrace[]
  readonly signals?: readonly (Omit<Signal, 'value'> & { readonly value: number })[]
}

/** With `isClaim`, the attempt starts at the moment of this write. */
export function encodeRecord(record: KeyRecord, isClaim = false): Buffer {
  const broken = brokenInvariant(record)
  if (broken) throw new UnreadableRecordError(`unavez refused to write a record that breaks its rule: ${broken}`)
  const attempt = record.attempt ? attemptText(record.attempt, isClaim) : ''
  const effects = record.effects.map((effect) => effectText(effect, record.attempt)).join()
  const text = `${record.service}\n${attempt}\n${effects}\n${detailsText(record)}\n${record.request ?? ''}\0`
  const blobs = [record.input]
  for (const { value } of record.effects) blobs.push(value)
  for (const { value } of record.signals) blobs.push(value)
  blobs.push(record.payload, record.answer)

  let at = AT.text + Buffer.byteLength(text)
  const body = Buffer.allocUnsafe(blobs.reduce((size, blob) => size + (blob?.length ?? 0), at))
  body[AT.format] = FORMAT
  body[AT.state] = STATES.indexOf(record.state)
  body[AT.method] = record.rules ? METHOD.withRules : METHOD.withoutRules
  writeHex(body, AT.fingerprint, record.fingerprint)
  writeHex(body, AT.operationId, record.operationId)
  body.write(text, AT.text)
  for (const blob of blobs) {
    if (blob) body.set(blob, at)
    at += blob?.length ?? 0
  }
  body.writeUInt32BE(crc32(body.subarray(AT.format)))
  return body
}

export function decodeRecord(row: Row): KeyRecord {
  const body = asBuffer(row.body)
  if (body.length < AT.text || body.readUInt32BE(0) !== crc32(body.subarray(AT.format))) {
    throw new UnreadableRecordError('The stored record is damaged: its checksum does not match')
  }
  let record: KeyRecord | undefined
  let broken: string | undefined
  try {
    record = parse(row, body)
    broken = record && brokenInvariant(record)
  } catch {
    throw new UnreadableRecordError('The stored record is damaged: its details cannot be read')
  }
  if (!record) throw new UnreadableRecordError('The stored record was written by a newer unavez: upgrade this one')
  if (broken) throw new UnreadableRecordError(`The stored record is damaged: it breaks the rule that ${broken}`)
  if (row.reopenedAt !== undefined) record = afterOutage(record, row.reopenedAt)
  if (row.leap) record = afterLeap(record, row.leap)
  return row.lossAcceptedAt === undefined ? record : afterLoss(record, row.lossAcceptedAt)
}

/** Undefined for a format that this version does not know. */
function parse(row: Row, body: Buffer): KeyRecord | undefined {
  const [format, state, method] = [body[AT.format], STATES[body.readUInt8(AT.state)], body[AT.method]]
  if (
    !state ||
    (format !== 1 && format !== 2 && format !== FORMAT) ||
    (method !== METHOD.withoutRules && method !== METHOD.withRules)
  ) {
    return undefined
  }
  const textEnd = body.indexOf(0, AT.text)
  const text = body.toString('utf8', AT.text, textEnd)
  const [service = '', attemptJson, effectsJson, detailsJson, request] = format === FORMAT ? text.split('\n') : []
  const attempt = attemptJson ? unpackAttempt(JSON.parse(attemptJson), row.writtenAt) : undefined
  const effects: PackedEffect[] = effectsJson ? JSON.parse(`[${effectsJson}]`) : []
  const details: Details = detailsJson ? JSON.parse(detailsJson) : {}

  let at = textEnd + 1
  const take = (length = body.length - at): Uint8Array | undefined => {
    if (!length) return undefined
    at += length
    return body.subarray(at - length, at)
  }
  const operationId = uuidOf(body.toString('hex', AT.operationId, AT.text))
  const record: KeyRecord = {
    tenant: row.tenant,
    key: row.key,
    state,
    service,
    fingerprint: body.toString('hex', AT.fingerprint, AT.operationId),
    rules: method === METHOD.withRules ? (details.rules ?? PLAIN_RULES) : undefined,
    unique: details.unique,
    operationId,
    keepsId: details.keepsId ?? true,
    earlierRequests: details.earlierRequests ?? [],
    startedOver: details.startedOver ?? [],
    pinned: details.pinned ?? false,
    attempt,
    doubt: details.doubt,
    effectReported: details.effectReported ?? false,
    verdicts: details.verdicts ?? [],
    followUp: details.followUp,
    restarts: details.restarts ?? 0,
    input: take(details.input ?? 0),
    effects: effects.map((packed) => unpackEffect(packed, attempt, take)),
    trail: details.trail?.map((packed) => unpackTrace(packed, operationId)) ?? NONE,
    hasOldStepIds: details.hasOldStepIds ?? false,
    definition: details.definition,
    signals: details.signals?.map((signal) => ({ ...signal, value: take(signal.value) })) ?? NONE,
    cancel: details.cancel,
    batches: details.batches ?? NONE,
    hadEffect: details.hadEffect ?? false,
    lostRun: details.lostRun,
    payload: format === FORMAT ? take(body.length - at - (details.answer ?? 0)) : undefined,
    answer: take(details.answer ?? 0),
    labels: details.labels ?? {},
    request: request || undefined,
    history: details.history ?? [],
    isEventful: details.isEventful ?? false,
    revision: row.revision,
    claimedAt: row.claimedAt,
    writtenAt: row.writtenAt,
    expiresAt: row.expiresAt,
  }
  return format === FORMAT ? record : upgradeRecord(format, record, text, take)
}

function detailsText(record: KeyRecord): string {
  const { rules, earlierRequests, verdicts, trail, signals, labels, history } = record
  const details: { -readonly [Name in keyof Details]: Details[Name] } = {}
  if (rules && (rules.naming || rules.ignore.length > 0 || rules.headers)) details.rules = rules
  if (record.unique) details.unique = record.unique
  if (!record.keepsId) details.keepsId = false
  if (earlierRequests.length > 0) details.earlierRequests = earlierRequests
  if (record.startedOver.length > 0) details.startedOver = record.startedOver
  if (record.pinned) details.pinned = true
  if (record.doubt) details.doubt = record.doubt
  if (record.effectReported) details.effectReported = true
  if (verdicts.length > 0) details.verdicts = verdicts
  if (record.followUp) details.followUp = record.followUp
  if (record.restarts > 0) details.restarts = record.restarts
  if (trail.length > 0) details.trail = trail.map((trace) => packTrace(trace, record.operationId))
  if (record.hasOldStepIds) details.hasOldStepIds = true
  if (record.definition) details.definition = record.definition
  if (signals.length > 0) details.signals = signals.map((signal) => ({ ...signal, value: signal.value?.length ?? 0 }))
  if (record.cancel) details.cancel = record.cancel
  if (record.batches.length > 0) details.batches = record.batches
  if (record.answer) details.answer = record.answer.length
  if (record.hadEffect) details.hadEffect = true
  if (record.lostRun) details.lostRun = record.lostRun
  if (record.input) details.input = record.input.length
  if (Object.keys(labels).length > 0) details.labels = labels
  if (history.length > 0) details.history = history
  if (record.isEventful) details.isEventful = true
  return Object.keys(details).length > 0 ? JSON.stringify(details) : ''
}

/** The JSON of a `PackedAttempt`. Each write has one, and `JSON.stringify` takes several times as long as a template. */
function attemptText({ id, startedAt, continues, ended, terms }: AttemptRecord, isClaim: boolean): string {
  const flags = packFlags(continues, ended, terms.resumable, terms.observed)
  const timing = `${terms.leaseMs},${terms.timeoutMs},${terms.graceMs},${terms.retentionMs}`
  const background = `${json(terms.queue)},${json(terms.retries)}`
  return `["${id}",${isClaim ? null : startedAt},${flags},"${terms.kind}",${json(terms.route)},${timing},"${terms.secretId}",${background}]`
}

function unpackAttempt(packed: PackedAttempt, writtenAt: number): AttemptRecord {
  const [id, startedAt, flags, kind, route, leaseMs, timeoutMs, graceMs, retentionMs, secretId, queue, retries] = packed
  const [continues, ended, resumable, observed] = unpackFlags(flags)
  const timing = { leaseMs, timeoutMs, graceMs, retentionMs }
  return {
    id,
    terms: { kind, route, resumable, observed, ...timing, secretId, queue, retries: retries ?? undefined },
    startedAt: startedAt ?? writtenAt,
    continues,
    ended,
  }
}

/** The JSON of a `PackedEffect`. */
function effectText(effect: Effect, attempt: AttemptRecord | undefined): string {
  const { name, starts, transactional, hasReconciler, wasFreed, wasRejected, hadEffect } = effect
  const others = starts.length === 0 ? '[]' : starts.length === 1 && starts[0] === attempt?.id ? null : json(starts)
  const flags = packFlags(transactional, hasReconciler, wasFreed, wasRejected, hadEffect)
  const head = `${json(name)},${EFFECT_STATES.indexOf(effect.state)},${others},${flags},${effect.repeatableMs}`
  if (name === WHOLE) return `[${head}]`
  const result = `${effect.value?.length ?? 0},${json(effect.inputHash)},${json(effect.error)}`
  const kind = `${EFFECT_KINDS.indexOf(effect.kind)},${REVERSALS.indexOf(effect.reversal)}`
  const { reference, renewals, needsNewId, wakesAt, counts } = effect
  const hasRest = reference !== undefined || renewals > 0 || needsNewId || wakesAt !== undefined || counts
  const rest = hasRest ? `,${json({ reference, renewals, needsNewId, wakesAt, counts })}` : ''
  return `[${head},${effect.firstStartedAt ?? null},${result},${kind},${effect.endedAt ?? null}${rest}]`
}

function packTrace(trace: Trace, ownId: string): PackedTrace {
  const { name, kind, state, startedAt, endedAt, operationId, reference, renewals, counts } = trace
  const packed: PackedTrace = [name, EFFECT_KINDS.indexOf(kind), EFFECT_STATES.indexOf(state), startedAt, endedAt]
  if (operationId !== ownId) packed[5] = { operationId, reference, renewals, counts }
  else if (reference !== undefined || renewals > 0 || counts) packed[5] = { reference, renewals, counts }
  return packed
}

function unpackTrace([name, kind, state, startedAt, endedAt, rest]: PackedTrace, ownId: string): Trace {
  return {
    name,
    kind: EFFECT_KINDS[kind] ?? 'step',
    state: EFFECT_STATES[state] ?? 'in-doubt',
    operationId: rest?.operationId ?? ownId,
    startedAt,
    endedAt: endedAt ?? undefined,
    reference: rest?.reference,
    renewals: rest?.renewals ?? 0,
    counts: rest?.counts,
  }
}

function json(value: unknown): string {
  return value === undefined ? 'null' : value === '' ? '""' : JSON.stringify(value)
}

function unpackEffect(
  [
    name,
    state,
    starts,
    flags,
    repeatableMs,
    firstStartedAt,
    value = 0,
    inputHash,
    error,
    kind = 0,
    reversal = 0,
    endedAt,
    rest,
  ]: PackedEffect,
  attempt: AttemptRecord | undefined,
  take: (length: number) => Uint8Array | undefined,
): Effect {
  const [transactional, hasReconciler, wasFreed, wasRejected, hadEffect] = unpackFlags(flags)
  return {
    name,
    kind: EFFECT_KINDS[kind] ?? 'step',
    reversal: REVERSALS[reversal] ?? 'none',
    state: EFFECT_STATES[state] ?? 'in-doubt',
    starts: starts ?? [attempt?.id ?? ''],
    firstStartedAt: firstStartedAt ?? undefined,
    endedAt: endedAt ?? undefined,
    reference: rest?.reference,
    renewals: rest?.renewals ?? 0,
    needsNewId: rest?.needsNewId ?? false,
    wakesAt: rest?.wakesAt,
    counts: rest?.counts,
    inputHash: inputHash ?? undefined,
    transactional,
    repeatableMs,
    hasReconciler,
    wasFreed,
    wasRejected,
    hadEffect,
    value: take(value),
    error: error ?? undefined,
  }
}

function packFlags(first: boolean, second: boolean, third: boolean, fourth: boolean, fifth = false): number {
  return +first + 2 * +second + 4 * +third + 8 * +fourth + 16 * +fifth
}

function unpackFlags(bits: number): [boolean, boolean, boolean, boolean, boolean] {
  return [(bits & 1) > 0, (bits & 2) > 0, (bits & 4) > 0, (bits & 8) > 0, (bits & 16) > 0]
}
