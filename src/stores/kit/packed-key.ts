import { hash } from 'node:crypto'
import { uuidOf } from '../../core/bytes.js'

const UUID = /^[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}$/

/**
 * Most keys are UUIDs, and each stands in the table and in its index. So a lower-case UUID is kept as the byte FF,
 * which UTF-8 never has, and its 16 bytes. Any other key is kept as UTF-8.
 */
export function packKey(key: string): Buffer {
  if (!UUID.test(key)) return Buffer.from(key)
  return Buffer.from(`ff${key.replaceAll('-', '')}`, 'hex')
}

export function unpackKey(packed: Buffer): string {
  return packed[0] === 0xff ? uuidOf(packed.toString('hex', 1)) : packed.toString()
}

/** A queue's name may be too long for an index entry, so stores keep 16 bytes of its hash. */
export function packQueue(queue: string): Buffer {
  return hash('sha256', queue, 'buffer').subarray(0, 16)
}
