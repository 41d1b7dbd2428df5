/**
 * A record as the body of a row. Format 1:
 *
 *     checksum 4 | format 1 | state 1 | fingerprint method 1 | fingerprint 20 | operation id 16 |
 *     length of the details 4 | details (JSON; empty for most completed keys) | response
 */
import { crc32 } from 'node:zlib'
import { FINGERPRINT_METHOD } from './fingerprint.js'
import type { AttemptTerms, KeyRecord, State } from './record.js'
import type { Row } from './store.js'

const FORMAT = 1
const STATES: readonly State[] = ['running', 'completed', 'unknown', 'released']
const AT = { format: 4, state: 5, method: 6, fingerprint: 7, operationId: 27, length: 43, details: 47 } as const

/** A key exists but cannot be understood. It is never taken for an absent one. */
export class UnreadableRecordError extends Error {
  override readonly name = 'UnreadableRecordError'
}

/** Positional, since every claim writes one. */
type PackedTerms = [string, AttemptTerms['kind'], string, string, number, number, number, number, 0 | 1, string]

interface Details {
  a?: PackedTerms
  l?: KeyRecord['labels']
  h?: KeyRecord['history']
  q?: NonNullable<KeyRecord['asked']>
  p?: 1
}

export function encodeRecord(record: KeyRecord): Buffer {
  const details = detailsOf(record)
  const length = Buffer.byteLength(details)
  const body = Buffer.allocUnsafe(AT.details + length + (record.response?.length ?? 0))
  body[AT.format] = FORMAT
  body[AT.state] = STATES.indexOf(record.state)
  body[AT.method] = FINGERPRINT_METHOD
  body.write(record.fingerprint + record.operationId.replaceAll('-', ''), AT.fingerprint, 'hex')
  body.writeUInt32BE(length, AT.length)
  body.write(details, AT.details)
  if (record.response) body.set(record.response, AT.details + length)
  body.writeUInt32BE(crc32(body.subarray(AT.format)))
  return body
}

export function decodeRecord(row: Row): KeyRecord {
  const body = asBuffer(row.body)
  if (body.length < AT.details || body.readUInt32BE(0) !== crc32(body.subarray(AT.format))) {
    throw new UnreadableRecordError('The stored record is damaged: its checksum does not match')
  }
  const state = STATES[body.readUInt8(AT.state)]
  if (body[AT.format] !== FORMAT || body[AT.method] !== FINGERPRINT_METHOD || !state) {
    throw new UnreadableRecordError('The stored record was written by a newer unavez: upgrade this one')
  }
  const end = AT.details + body.readUInt32BE(AT.length)
  const details = end === AT.details ? {} : parseDetails(body.toString('utf8', AT.details, end))
  return {
    tenant: row.tenant,
    key: row.key,
    state,
    fingerprint: body.toString('hex', AT.fingerprint, AT.operationId),
    operationId: uuidOf(body.toString('hex', AT.operationId, AT.length)),
    attempt: details.a && unpackTerms(details.a),
    pinned: details.p === 1,
    labels: details.l ?? {},
    history: details.h ?? [],
    response: end < body.length ? body.subarray(end) : undefined,
    asked: details.q,
    revision: row.revision,
    claimedAt: row.claimedAt,
    writtenAt: row.writtenAt,
    expiresAt: row.expiresAt,
  }
}

export function asBuffer(bytes: Uint8Array): Buffer {
  return Buffer.isBuffer(bytes) ? bytes : Buffer.from(bytes.buffer, bytes.byteOffset, bytes.length)
}

export function uuidOf(hex: string): string {
  return `${hex.slice(0, 8)}-${hex.slice(8, 12)}-${hex.slice(12, 16)}-${hex.slice(16, 20)}-${hex.slice(20)}`
}

function detailsOf({ attempt, labels, history, asked, pinned }: KeyRecord): string {
  const details: Details = {}
  if (attempt) details.a = packTerms(attempt)
  if (Object.keys(labels).length > 0) details.l = labels
  if (history.length > 0) details.h = history
  if (asked) details.q = asked
  if (pinned) details.p = 1
  const text = JSON.stringify(details)
  return text === '{}' ? '' : text
}

function parseDetails(text: string): Details {
  try {
    return { ...JSON.parse(text) }
  } catch {
    throw new UnreadableRecordError('The stored record is damaged: its details are not JSON')
  }
}

function packTerms(terms: AttemptTerms): PackedTerms {
  const { id, kind, source, route, leaseMs, timeoutMs, graceMs, retentionMs, transactional, secretId } = terms
  return [id, kind, source, route, leaseMs, timeoutMs, graceMs, retentionMs, transactional ? 1 : 0, secretId]
}

function unpackTerms(packed: PackedTerms): AttemptTerms {
  const [id, kind, source, route, leaseMs, timeoutMs, graceMs, retentionMs, transactional, secretId] = packed
  return { id, kind, source, route, leaseMs, timeoutMs, graceMs, retentionMs, transactional: !!transactional, secretId }
}
