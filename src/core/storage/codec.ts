/**
 * A record as the body of a row. Format 3:
 *
 *     checksum 4 | format 1 | state 1 | fingerprint method 1 | fingerprint 20 | operation id 16 |
 *     service | newline | attempt (JSON) | newline | details (JSON) | newline | method and path | NUL |
 *     input | each step's value | payload
 *
 * Most completed keys have neither an attempt nor details. No part of the text holds a newline or a NUL.
 * Format 2 has the same layout, and format 1 the same head.
 */
import { crc32 } from 'node:zlib'
import { asBuffer, uuidOf, writeHex } from '../bytes.js'
import { brokenInvariant } from '../model/invariants.js'
import { afterLeap } from '../model/leaps.js'
import { afterLoss } from '../model/losses.js'
import {
  type AttemptRecord,
  isContradicted,
  type KeyRecord,
  type Rules,
  STATES,
  type StepRecord,
  type Terms,
} from '../model/record.js'
import { decodeTextV1 } from './codec-v1.js'
import { UnreadableRecordError } from './errors.js'
import type { Row } from './store.js'

const FORMAT = 3
const AT = { format: 4, state: 5, method: 6, fingerprint: 7, operationId: 27, text: 43 } as const

/** Method 1 is that of version 0.1.0, which did not store its rules. A record keeps the method that it was hashed by. */
const METHOD = { withoutRules: 1, withRules: 2 } as const
const PLAIN_RULES: Rules = { naming: '', ignore: [] }

/** Positional, since every claim writes one. */
type PackedAttempt = [
  id: string,
  /** Null for the moment of the write, so that the store dates a claim and the claimant's clock never counts. */
  startedAt: number | null,
  continues: number,
  ended: number,
  kind: Terms['kind'],
  route: string,
  mode: Terms['mode'],
  leaseMs: number,
  timeoutMs: number,
  graceMs: number,
  retentionMs: number,
  repeatableMs: number,
  secretId: string,
  queue: string,
  retries: Terms['retries'] | null,
]

/** The members that most records leave at their defaults. Bytes are given by their length, and follow the text. */
interface Details extends Partial<Omit<KeyRecord, 'steps' | 'input'>> {
  readonly steps?: readonly (Omit<StepRecord, 'value'> & { readonly value?: number | undefined })[]
  readonly input?: number
}

/** With `isClaim`, the attempt starts at the moment of this write. */
export function encodeRecord(record: KeyRecord, isClaim = false): Buffer {
  const broken = brokenInvariant(record)
  if (broken) throw new UnreadableRecordError(`unavez refused to write a record that breaks its rule: ${broken}`)
  const attempt = record.attempt ? JSON.stringify(packAttempt(record.attempt, isClaim)) : ''
  const text = `${record.service}\n${attempt}\n${detailsText(record)}\n${record.request ?? ''}\0`
  const blobs = [record.input, ...record.steps.map(({ value }) => value), record.payload]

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

/** Whether version 0.1.0 wrote this row. */
export function isFormat1(row: Row): boolean {
  return row.body[AT.format] === 1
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
  const [service = '', attempt, detailsText, request] = format === 1 ? [] : text.split('\n')
  const details: Details = detailsText ? JSON.parse(detailsText) : {}

  let at = textEnd + 1
  const take = (length: number | undefined): Uint8Array | undefined => {
    if (!length) return undefined
    at += length
    return body.subarray(at - length, at)
  }
  const record: KeyRecord = {
    tenant: row.tenant,
    key: row.key,
    state,
    service,
    fingerprint: body.toString('hex', AT.fingerprint, AT.operationId),
    rules: method === METHOD.withRules ? (details.rules ?? PLAIN_RULES) : undefined,
    operationId: uuidOf(body.toString('hex', AT.operationId, AT.text)),
    keepsId: details.keepsId ?? true,
    earlierRequests: details.earlierRequests ?? [],
    startedOver: details.startedOver ?? [],
    pinned: details.pinned ?? false,
    attempt: attempt ? unpackAttempt(JSON.parse(attempt), row.writtenAt) : undefined,
    doubt: details.doubt,
    overlap: details.overlap,
    effectReported: details.effectReported ?? false,
    verdicts: details.verdicts ?? [],
    followUp: details.followUp,
    restarts: details.restarts ?? 0,
    input: take(details.input),
    steps: details.steps?.map((step) => ({ ...step, value: take(step.value) })) ?? [],
    hadEffect: details.hadEffect,
    lostRun: details.lostRun,
    payload: take(body.length - at),
    labels: details.labels ?? {},
    request: request || undefined,
    history: details.history ?? [],
    revision: row.revision,
    claimedAt: row.claimedAt,
    writtenAt: row.writtenAt,
    expiresAt: row.expiresAt,
  }
  if (format === FORMAT) return record
  return withKnownEffects(format === 1 ? { ...record, ...decodeTextV1(text, state, row.claimedAt) } : record)
}

/** Earlier formats told of these effects only in the history and the doubt. */
function withKnownEffects(record: KeyRecord): KeyRecord {
  const { state, history, doubt, steps } = record
  if (doubt?.cause === 'value-not-stored') {
    return { ...record, steps: steps.map((step) => (step.state === 'in-doubt' ? { ...step, hadEffect: true } : step)) }
  }
  const last = history.findLast(({ type }) => type === 'verdict' || type === 'freed')
  const wasExecuted = isContradicted(record) || (last?.type === 'verdict' && last.outcome === 'executed')
  return state === 'completed' && wasExecuted ? { ...record, hadEffect: true } : record
}

function detailsText(record: KeyRecord): string {
  const { rules, earlierRequests, verdicts, steps, labels, history } = record
  const details: { -readonly [Name in keyof Details]: Details[Name] } = {}
  if (rules && (rules.naming || rules.ignore.length > 0 || rules.headers)) details.rules = rules
  if (!record.keepsId) details.keepsId = false
  if (earlierRequests.length > 0) details.earlierRequests = earlierRequests
  if (record.startedOver.length > 0) details.startedOver = record.startedOver
  if (record.pinned) details.pinned = true
  if (record.doubt) details.doubt = record.doubt
  if (record.overlap) details.overlap = record.overlap
  if (record.effectReported) details.effectReported = true
  if (verdicts.length > 0) details.verdicts = verdicts
  if (record.followUp) details.followUp = record.followUp
  if (record.restarts > 0) details.restarts = record.restarts
  if (record.hadEffect) details.hadEffect = true
  if (record.lostRun) details.lostRun = record.lostRun
  if (record.input) details.input = record.input.length
  if (steps.length > 0) details.steps = steps.map((step) => ({ ...step, value: step.value?.length }))
  if (Object.keys(labels).length > 0) details.labels = labels
  if (history.length > 0) details.history = history
  return Object.keys(details).length > 0 ? JSON.stringify(details) : ''
}

function packAttempt({ id, startedAt, continues, ended, terms }: AttemptRecord, isClaim: boolean): PackedAttempt {
  return [
    id,
    isClaim ? null : startedAt,
    Number(continues),
    Number(ended),
    terms.kind,
    terms.route,
    terms.mode,
    terms.leaseMs,
    terms.timeoutMs,
    terms.graceMs,
    terms.retentionMs,
    terms.repeatableMs,
    terms.secretId,
    terms.queue,
    terms.retries ?? null,
  ]
}

function unpackAttempt(packed: PackedAttempt, writtenAt: number): AttemptRecord {
  const [id, startedAt, continues, ended, kind, route, mode, ...rest] = packed
  const [leaseMs, timeoutMs, graceMs, retentionMs, repeatableMs, secretId, queue, retries] = rest
  const timing = { leaseMs, timeoutMs, graceMs, retentionMs, repeatableMs }
  return {
    id,
    terms: { kind, route, mode, ...timing, secretId, queue, retries: retries ?? undefined },
    startedAt: startedAt ?? writtenAt,
    continues: continues === 1,
    ended: ended === 1,
  }
}
