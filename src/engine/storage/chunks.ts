/**
 * A large payload lies outside its record, in notes of its own, and the record's payload is a reference to them:
 *
 *     reference   255 | length 4 | id 16 | cipher key 32 | the payload's first 3 bytes
 *     chunk       tag 16 | ciphertext
 *
 * The chunks are written first. Only the reference has their key, so they are noise before it is written, and again
 * once it is erased. The vault seals a reference like any other payload, so a change of secret leaves the chunks alone.
 * It puts `254 | length 4 | id 16` before it in the clear, so that any process can renew the chunks or drop them.
 */
import { createCipheriv, createDecipheriv, randomBytes } from 'node:crypto'
import { asBuffer } from '../../model/bytes.js'
import { noteTenant } from './notes.js'
import type { KeyId } from './store.js'
import { UnreadableRecordError } from './store.js'

/** No other payload starts with this byte. */
const REFERENCE = 255
const LABEL = 254
const AT = { length: 1, id: 5, key: 21, beginning: 53 } as const
/** Enough for a response's status. */
const BEGINNING_BYTES = 3
const TAG_BYTES = 16
const CHUNK_BYTES = 256 * 1024

const CHUNK_TENANT = noteTenant('chunk')

/** Which chunks a payload has. */
export interface Extent {
  readonly length: number
  readonly id: string
}

export interface Reference extends Extent {
  readonly key: Uint8Array
  readonly beginning: Uint8Array
}

/** One part of a payload, and the note that holds it. */
interface Chunk {
  readonly id: KeyId
  readonly start: number
  readonly length: number
}

/** A new reference, as it is stored. */
export function referenceTo(payload: Uint8Array): Buffer {
  const packed = Buffer.concat([randomBytes(AT.beginning), payload.subarray(0, BEGINNING_BYTES)])
  packed[0] = REFERENCE
  packed.writeUInt32BE(payload.length, AT.length)
  return packed
}

export function isReference(payload: Uint8Array): boolean {
  return payload[0] === REFERENCE
}

export function readReference(payload: Uint8Array): Reference {
  const packed = asBuffer(payload)
  return {
    length: packed.readUInt32BE(AT.length),
    id: packed.toString('base64url', AT.id, AT.key),
    key: packed.subarray(AT.key, AT.beginning),
    beginning: packed.subarray(AT.beginning),
  }
}

/** What goes before this payload once it is encrypted. Empty unless it is a reference. */
export function labelFor(plain: Uint8Array): Buffer {
  return isReference(plain) ? Buffer.concat([Buffer.of(LABEL), plain.subarray(AT.length, AT.key)]) : Buffer.alloc(0)
}

export function withoutLabel(stored: Uint8Array): Uint8Array {
  return stored[0] === LABEL ? stored.subarray(AT.key) : stored
}

/** Undefined for a payload that is whole in its record. */
export function extentOf(stored: Uint8Array): Extent | undefined {
  return stored[0] === LABEL || isReference(stored) ? readReference(stored) : undefined
}

export function chunksOf({ id, length }: Extent): Chunk[] {
  return Array.from({ length: Math.ceil(length / CHUNK_BYTES) }, (_, index) => ({
    id: { tenant: CHUNK_TENANT, key: `${id}.${index}` },
    start: index * CHUNK_BYTES,
    length: Math.min(CHUNK_BYTES, length - index * CHUNK_BYTES),
  }))
}

export function encodeChunk({ key }: Reference, chunk: Chunk, payload: Uint8Array): Buffer {
  const cipher = createCipheriv('aes-256-gcm', key, nonceOf(chunk))
  const text = [cipher.update(payload.subarray(chunk.start, chunk.start + chunk.length)), cipher.final()]
  return Buffer.concat([cipher.getAuthTag(), ...text])
}

export function decodeChunk({ key }: Reference, chunk: Chunk, body: Uint8Array): Buffer {
  try {
    const decipher = createDecipheriv('aes-256-gcm', key, nonceOf(chunk), { authTagLength: TAG_BYTES })
    const plain = decipher.setAuthTag(body.subarray(0, TAG_BYTES)).update(body.subarray(TAG_BYTES))
    decipher.final()
    return plain
  } catch {
    throw new UnreadableRecordError('A part of what this key stores is damaged')
  }
}

/** A cipher key serves one payload, so a chunk's place in it is a safe nonce. */
function nonceOf({ start }: Chunk): Buffer {
  const nonce = Buffer.alloc(12)
  nonce.writeUInt32BE(start)
  return nonce
}
