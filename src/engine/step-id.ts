import { hash } from 'node:crypto'
import { uuidOf } from '../model/bytes.js'

/** A UUID of version 5 in the operation id's namespace, so that it needs no storing and is the same on every run. */
export function stepIdOf(operationId: string, name: string, renewals = 0): string {
  const namespace = Buffer.from(operationId.replaceAll('-', ''), 'hex')
  const bytes = hash(
    'sha1',
    Buffer.concat([namespace, Buffer.from(renewals > 0 ? `${name}\0${renewals}` : name)]),
    'buffer',
  )
  bytes[6] = (bytes.readUInt8(6) & 0x0f) | 0x50
  bytes[8] = (bytes.readUInt8(8) & 0x3f) | 0x80
  return uuidOf(bytes.toString('hex', 0, 16))
}

export function operationIdAfter(startedOver: string): string {
  return derivedOperationId(startedOver, '\0start over')
}

export function operationIdOfItem(batch: string, step: string, key: string): string {
  return derivedOperationId(batch, `\0${step}\0${key}`)
}

/** A restored copy of a key comes to the same id that a lost run has used. It keeps the digits of the time and the version. */
function derivedOperationId(from: string, name: string): string {
  const derived = stepIdOf(from, name)
  return derived.slice(0, 9) + from.slice(9, 17) + derived.slice(17)
}
