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
