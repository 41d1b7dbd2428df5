/** Force free, mark taken and mark handled, against a store. The rules are in the model. */
import { type Duration, toMilliseconds } from '../../engine/duration.js'
import { isNoteTenant } from '../../engine/storage/notes.js'
import { isStorableName, type KeyId } from '../../engine/storage/store.js'
import { secretIdOf } from '../../engine/storage/vault.js'
import { statusIn } from '../../http/response.js'
import { forceFree, isContradicted, markHandled, markTaken } from '../../model/overrides.js'
import type { KeyRecord } from '../../model/record.js'
import { type ChangeOptions, changeKey, checkSignature, type KeyChange, type KeyParts } from './changes.js'

export interface FreeOptions extends ChangeOptions {
  /** The status that was looked into. A key that another status completed is refused. */
  readonly status?: number | undefined
}

export interface MarkOptions extends ChangeOptions {
  /** For how long from now the key stays taken. Default 90 days. */
  readonly retention?: Duration | undefined
}

export async function freeKey(parts: KeyParts, id: KeyId, options: FreeOptions): Promise<KeyChange> {
  const { records, payloads, runtime } = parts
  const signature = checkSignature(options)
  let before: KeyRecord | undefined
  const change = await changeKey(records, await records.read(id), options, (record, now) => {
    if (!record) return undefined
    before = record
    if (record.state === 'completed' && isContradicted(record)) return 'contradicted'
    const status = statusOf(parts, record)
    if (options.status !== undefined && status !== options.status) return 'not-freeable'
    const secretId = record.payload ? secretIdOf(record.payload) : ''
    const freeing = { ...signature, status, secretId, attemptId: runtime.uuid() }
    return forceFree(record, freeing, now) ?? 'not-freeable'
  })
  // Nobody can read the chunks any more. If they cannot be dropped now, they go when they expire.
  if (change.done && !options.dryRun && before) await payloads.discardResult(before).catch(() => {})
  return change
}

/** Undefined unless the key stores a response. Throws without the secret that encrypted it. */
export function statusOf({ payloads }: KeyParts, record: KeyRecord): number | undefined {
  return record.payload && statusIn(payloads.locate(record, record.payload).beginning)
}

export async function markKeyTaken(
  { records, runtime }: KeyParts,
  { tenant, key }: KeyId,
  options: MarkOptions,
): Promise<KeyChange> {
  if (!isStorableName(tenant) || isNoteTenant(tenant) || !isStorableName(key)) {
    throw new RangeError('A tenant and a key are each text of 1 to 255 characters')
  }
  const retentionMs = toMilliseconds('retention', options.retention ?? '90d')
  const taking = { tenant, key, ...checkSignature(options), retentionMs, operationId: runtime.uuid() }
  const seen = await records.read({ tenant, key })
  return changeKey(records, seen, options, (record, now) => markTaken(record, taking, now) ?? 'not-forgotten')
}

export async function markKeyHandled({ records }: KeyParts, id: KeyId, options: ChangeOptions): Promise<KeyChange> {
  const signature = checkSignature(options)
  return changeKey(records, await records.read(id), options, (record, now) => {
    // A write to a running key would renew its lease.
    if (record?.state === 'running') return 'running'
    return record && (markHandled(record, signature, now) ?? 'not-contradicted')
  })
}
