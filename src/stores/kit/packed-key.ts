import { hash } from 'node:crypto'
import type { KeyId } from '../../engine/storage/store.js'
import { uuidOf, writeHex } from '../../model/bytes.js'

const UUID = /^[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}$/

/**
 * Most keys are UUIDs, and each stands in the table and in its index. So a lower-case UUID is kept as the byte FF,
 * which UTF-8 never has, and its 16 bytes. Any other key is kept as UTF-8.
 */
export function packKey(key: string): Buffer {
  if (!UUID.test(key)) return Buffer.from(key)
  const packed = Buffer.allocUnsafe(17)
  packed[0] = 0xff
  writeHex(packed, 1, key)
  return packed
}

export function unpackKey(packed: Buffer): string {
  return packed[0] === 0xff ? uuidOf(packed.toString('hex', 1)) : packed.toString()
}

/** The packed key, a NUL and the tenant, as one value of up to 1,531 bytes. The rows of one key sort together. */
export function packId({ key, tenant }: KeyId): Buffer {
  return Buffer.concat([packKey(key), Buffer.from(`\0${tenant}`)])
}

export function unpackId(packed: Buffer): KeyId {
  const end = packed.lastIndexOf(0)
  return { key: unpackKey(packed.subarray(0, end)), tenant: packed.toString('utf8', end + 1) }
}

/** A queue's name may be too long for an index entry, so stores keep 16 bytes of its hash. */
export function packQueue(queue: string): Buffer {
  return hash('sha256', queue, 'buffer').subarray(0, 16)
}
