import { crc32 } from 'node:zlib'
import { asBuffer } from '../../model/bytes.js'
import { UnreadableRecordError } from './store.js'

/**
 * A note is a row that unavez keeps for itself, beside the callers' keys: `checksum 4 | JSON`. Its tenant starts with
 * a control character that no caller's tenant may start with, and listings of keys pass over it.
 */
const NOTE_MARK = '\x01'

export const NOTE_LIFETIME = 36_500 * 86_400_000

/** The tenant under which notes of one kind are kept. */
export function noteTenant(kind: string): string {
  return NOTE_MARK + kind
}

export function isNoteTenant(tenant: string): boolean {
  return tenant.startsWith(NOTE_MARK)
}

export function encodeNote(value: unknown): Buffer {
  const body = Buffer.from(`    ${JSON.stringify(value)}`)
  body.writeUInt32BE(crc32(body.subarray(4)))
  return body
}

export function decodeNote<Value>(bytes: Uint8Array): Value {
  const body = asBuffer(bytes)
  if (body.length <= 4 || body.readUInt32BE(0) !== crc32(body.subarray(4))) {
    throw new UnreadableRecordError('A note that unavez keeps in the store is damaged: its checksum does not match')
  }
  return JSON.parse(body.toString('utf8', 4))
}
