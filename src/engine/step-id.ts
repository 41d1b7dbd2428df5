import { hash } from 'node:crypto'
import { uuidOf } from '../model/bytes.js'

/** A UUID of version 5 in the operation id's namespace, so that it needs no storing and is the same on every run. */
export function stepIdOf(operationId: string, name: string): string {
  const namespace = Buffer.from(operationId.replaceAll('-', ''), 'hex')
  const bytes = hash('sha1', Buffer.concat([namespace, Buffer.from(name)]), 'buffer')
  bytes[6] = (bytes.readUInt8(6) & 0x0f) | 0x50
  bytes[8] = (bytes.readUInt8(8) & 0x3f) | 0x80
  return uuidOf(bytes.toString('hex', 0, 16))
}

/**
 * The operation id that follows a start-over. It is derived, so that a restored copy of the key comes to the id that a
 * lost run has used. It keeps the digits that hold the time and the version.
 */
export function operationIdAfter(previous: string): string {
  const derived = stepIdOf(previous, '\0start over')
  return derived.slice(0, 9) + previous.slice(9, 17) + derived.slice(17)
}
