/** Ids that follow from an operation id, so that they need no storing, and a restored copy of a key comes to the same. */
import { hash } from 'node:crypto'
import { uuidOf } from '../model/bytes.js'
import type { KeyRecord } from '../model/record.js'

type Run = Pick<KeyRecord, 'operationId' | 'hasOldStepIds'>

/** It has the digits by which its operation id is indexed, so a step needs no entry of its own in the index. */
export function stepIdOf({ operationId, hasOldStepIds }: Run, name: string, renewals = 0): string {
  const hashed = hashOf(operationId, renewals > 0 ? `${name}\0${renewals}` : name)
  return hasOldStepIds ? hashed : withTimeOf(operationId, hashed).slice(0, -2) + operationId.slice(-2)
}

export function operationIdAfter(startedOver: string): string {
  return withTimeOf(startedOver, hashOf(startedOver, '\0start over'))
}

export function operationIdOfItem(batch: string, step: string, key: string): string {
  return withTimeOf(batch, hashOf(batch, `\0${step}\0${key}`))
}

/** A UUID of version 5 in the operation id's namespace. */
function hashOf(operationId: string, name: string): string {
  const namespace = Buffer.from(operationId.replaceAll('-', ''), 'hex')
  const bytes = hash('sha1', Buffer.concat([namespace, Buffer.from(name)]), 'buffer')
  bytes[6] = (bytes.readUInt8(6) & 0x0f) | 0x50
  bytes[8] = (bytes.readUInt8(8) & 0x3f) | 0x80
  return uuidOf(bytes.toString('hex', 0, 16))
}

/** Those digits hold the version too. */
function withTimeOf(operationId: string, id: string): string {
  return id.slice(0, 9) + operationId.slice(9, 17) + id.slice(17)
}
