/**
 * A record as the body of a row. Format 1:
 *
 *     checksum 4 | format 1 | state 1 | fingerprint method 1 | fingerprint 20 | operation id 16 |
 *     attempt (JSON) | newline | details (JSON) | NUL | response
 *
 * Most completed keys have neither an attempt nor details. JSON holds no raw newline or NUL.
 */
import { crc32 } from 'node:zlib'
import { FINGERPRINT_METHOD } from '../../fingerprint/hash.js'
import { asBuffer, uuidOf } from '../bytes.js'
import type { AttemptTerms, KeyRecord, State } from '../model/record.js'
import type { Row } from './store.js'

const FORMAT = 1
const STATES: readonly State[] = ['running', 'completed', 'unknown', 'released']
const AT = { format: 4, state: 5, method: 6, fingerprint: 7, operationId: 27, text: 43 } as const

/** A key exists but cannot be understood. It is never taken for an absent one. */
export class UnreadableRecordError extends Error {
  override readonly name = 'UnreadableRecordError'
}

/** Positional, since every claim writes one. */
type PackedTerms = [string, AttemptTerms['kind'], string, string, number, number, number, number, 0 | 1, string]

type Details = Partial<Pick<KeyRecord, 'labels' | 'history' | 'asked' | 'pinned'>>

export function encodeRecord(record: KeyRecord): Buffer {
  const { attempt, response } = record
  const text = `${attempt ? termsText(attempt) : ''}\n${detailsText(record)}\0`
  const end = AT.text + Buffer.byteLength(text)
  const body = Buffer.allocUnsafe(end + (response?.length ?? 0))
  body[AT.format] = FORMAT
  body[AT.state] = STATES.indexOf(record.state)
  body[AT.method] = FINGERPRINT_METHOD
  writeHex(record.fingerprint, body, AT.fingerprint)
  writeHex(record.operationId, body, AT.operationId)
  body.write(text, AT.text)
  if (response) body.set(response, end)
  body.writeUInt32BE(crc32(body.subarray(AT.format)))
  return body
}

export function decodeRecord(row: Row): KeyRecord {
  const body = asBuffer(row.body)
  if (body.length < AT.text || body.readUInt32BE(0) !== crc32(body.subarray(AT.format))) {
    throw new UnreadableRecordError('The stored record is damaged: its checksum does not match')
  }
  const state = STATES[body.readUInt8(AT.state)]
  if (body[AT.format] !== FORMAT || body[AT.method] !== FINGERPRINT_METHOD || !state) {
    throw new UnreadableRecordError('The stored record was written by a newer unavez: upgrade this one')
  }
  const end = body.indexOf(0, AT.text)
  const text = body.toString('utf8', AT.text, end)
  const split = text.indexOf('\n')
  const terms = parse<PackedTerms>(text.slice(0, split))
  const details = parse<Details>(text.slice(split + 1))
  return {
    tenant: row.tenant,
    key: row.key,
    state,
    fingerprint: body.toString('hex', AT.fingerprint, AT.operationId),
    operationId: uuidOf(body.toString('hex', AT.operationId, AT.text)),
    attempt: Array.isArray(terms) ? unpackTerms(terms) : undefined,
    pinned: details?.pinned === true,
    labels: details?.labels ?? {},
    history: details?.history ?? [],
    response: end + 1 < body.length ? body.subarray(end + 1) : undefined,
    asked: details?.asked,
    revision: row.revision,
    claimedAt: row.claimedAt,
    writtenAt: row.writtenAt,
    expiresAt: row.expiresAt,
  }
}

/** Lower-case hex, whose dashes are passed over. For a few bytes this beats a call into Node. */
export function writeHex(hex: string, bytes: Uint8Array, from: number): void {
  const digit = (code: number): number => (code & 15) + 9 * (code >> 6)
  for (let at = 0, to = from; at < hex.length; at += 2) {
    if (hex[at] === '-') at++
    bytes[to++] = (digit(hex.charCodeAt(at)) << 4) | digit(hex.charCodeAt(at + 1))
  }
}

function detailsText({ labels, history, asked, pinned }: KeyRecord): string {
  const labelled = Object.keys(labels).length > 0
  if (history.length === 0 && !asked && !pinned) return labelled ? JSON.stringify({ labels }) : ''
  return JSON.stringify({ labels, history, asked, pinned })
}

function parse<Value>(text: string): Value | undefined {
  try {
    return text ? JSON.parse(text) : undefined
  } catch {
    throw new UnreadableRecordError('The stored record is damaged: its details are not JSON')
  }
}

/** The claims of one route differ only in their id, so the rest is spelled once. */
let spelled: { readonly terms: unknown[]; readonly text: string } | undefined

function termsText(attempt: AttemptTerms): string {
  const { id, kind, source, route, leaseMs, timeoutMs, graceMs, retentionMs, transactional, secretId } = attempt
  const terms = [kind, source, route, leaseMs, timeoutMs, graceMs, retentionMs, +transactional, secretId]
  if (!spelled?.terms.every((term, index) => term === terms[index]))
    spelled = { terms, text: JSON.stringify(terms).slice(1) }
  return `["${id}",${spelled.text}`
}

function unpackTerms(packed: PackedTerms): AttemptTerms {
  const [id, kind, source, route, leaseMs, timeoutMs, graceMs, retentionMs, transactional, secretId] = packed
  return { id, kind, source, route, leaseMs, timeoutMs, graceMs, retentionMs, transactional: !!transactional, secretId }
}
