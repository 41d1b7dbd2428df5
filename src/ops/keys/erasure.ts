/** Erasing what a key stores, and all that a tenant's keys store. Either way the keys stay as taken as they were. */

import { renewOpenKeys } from '../../engine/background/open-keys.js'
import { escaped } from '../../engine/claiming/tenant-names.js'
import { acceptanceOf } from '../../engine/storage/markers.js'
import { isNoteTenant } from '../../engine/storage/notes.js'
import type { Records } from '../../engine/storage/records.js'
import { isStorableName, type KeyId, type Row } from '../../engine/storage/store.js'
import { statusIn } from '../../http/response.js'
import { current } from '../../model/claims.js'
import { erase, erased, holdsData, type Signature } from '../../model/overrides.js'
import type { KeyRecord } from '../../model/record.js'
import { awaitsLateResult, holdsValue } from '../../model/unique.js'
import { type ChangeOptions, changeKey, checkSignature, type KeyChange, type KeyParts } from './changes.js'
import { inParallel } from './parallel.js'
import { eraseFromReport } from './report.js'

export interface TenantErasureOptions extends Signature {
  /** Only counts. */
  readonly dryRun?: boolean | undefined
  /** Called after each page of the store, with the counts so far. */
  readonly onProgress?: ((counts: TenantErasure) => void) | undefined
}

export interface TenantErasure {
  /** The tenant's stored names: its own, and those with a namespace or an account header. */
  readonly names: readonly string[]
  /** How many keys were read, of any tenant. */
  readonly read: number
  readonly erased: number
  /** Keys that had nothing to erase. */
  readonly empty: number
  /** Keys that were left, because their work is under way. Erase the tenant again once it has ended. */
  readonly running: number
  /** Keys that keep their input, their steps' values or a signal, which they need to go on. */
  readonly resumable: number
  /** Keys that were left, because their records are damaged. */
  readonly unreadable: number
}

type Counts = Record<Exclude<keyof TenantErasure, 'names'>, number>

const PURGED_AT_ONCE = 1000
/** What follows a tenant's own name in a stored one. Version 0.1.0 did not store the naming that would say so. */
const NAMING_PART = /^\|(@|[^|=]+=)/

export async function eraseKey({ records, payloads }: KeyParts, id: KeyId, options: ChangeOptions): Promise<KeyChange> {
  const signature = checkSignature(options)
  let before: KeyRecord | undefined
  const change = await changeKey(records, await records.read(id), options, (record, now) => {
    before = record
    return record?.state === 'running'
      ? 'running'
      : record && erase(withoutFreedValue(payloads, record), signature, now)
  })
  // Nobody can read the chunks any more. If they cannot be dropped now, they go when they expire.
  if (change.done && !options.dryRun && before) await payloads.discard(before, erased(before)).catch(() => {})
  return change
}

/** Only its response tells that a key was declined, so without this its order could never be paid. */
function withoutFreedValue(payloads: KeyParts['payloads'], record: KeyRecord): KeyRecord {
  const beginning = record.unique ? payloads.beginningOf(record) : undefined
  const isFreed = beginning && !holdsValue(record, statusIn(beginning)) && !awaitsLateResult(record)
  return isFreed ? { ...record, unique: undefined } : record
}

/** It reads every key of the store, since a tenant can have many stored names. */
export async function eraseTenant(
  parts: KeyParts,
  tenant: string,
  options: TenantErasureOptions,
): Promise<TenantErasure> {
  if (!isStorableName(tenant) || isNoteTenant(tenant)) throw new RangeError('A tenant is text of 1 to 255 characters')
  const { records } = parts
  const signature = checkSignature(options)
  const counts: Counts = { read: 0, erased: 0, empty: 0, running: 0, resumable: 0, unreadable: 0 }
  const names = new Set<string>()
  const soFar = (): TenantErasure => ({ names: [...names].sort(), ...counts })
  // With a namespace or account headers, a name such as "auth0|42" is stored escaped, even if no header was sent.
  const spelled = escaped(tenant)
  const isUnderNaming = (name: string): boolean =>
    name === spelled || (name.startsWith(spelled) && NAMING_PART.test(name.slice(spelled.length)))

  async function eraseRow(row: Row, now: number): Promise<void> {
    const stored = decodedOrNot(records, row)
    // Without a namespace or account headers, "a|b=c" is a tenant of its own, and not an account of "a".
    if (row.tenant !== tenant && stored?.rules?.naming === '') return
    names.add(row.tenant)
    if (!stored) return void counts.unreadable++
    const record = current({ now, record: stored })
    if (!record) return
    if (record.state === 'running') return void counts.running++
    if (needsValues(record)) counts.resumable++
    if (!holdsData(record)) return void counts.empty++
    if (options.dryRun) return void counts.erased++
    // The chunks go first, because only the record can lead a second run to them.
    await parts.payloads.discard(record, erased(record))
    const change = await eraseKey(parts, row, signature)
    if (change.done) counts.erased++
    else if (change.refusal === 'running') counts.running++
  }

  for await (const { now, rows } of records.pages({ keysOnly: true })) {
    const own = rows.filter((row) => row.tenant === tenant || isUnderNaming(row.tenant))
    await inParallel(own, (row) => eraseRow(row, now))
    counts.read += rows.length
    options.onProgress?.(soFar())
  }

  if (!options.dryRun) {
    await eraseFromReport(records, tenant)
    await eraseNotes(records, new Set([tenant, ...names]))
    // An expired key still has its response in the store until it is purged.
    for await (const _page of renewOpenKeys(parts));
    while ((await records.purge(PURGED_AT_ONCE)) >= PURGED_AT_ONCE);
  }
  return soFar()
}

function needsValues({ input, effects, signals }: KeyRecord): boolean {
  return input !== undefined || [...effects, ...signals].some(({ value }) => value)
}

function decodedOrNot(records: Records, row: Row): KeyRecord | undefined {
  try {
    return records.decode(row)
  } catch {
    return undefined
  }
}

/** Markers stay, because they keep keys taken. */
async function eraseNotes(records: Records, names: ReadonlySet<string>): Promise<void> {
  for (const name of names) {
    const { value, revision } = await records.readNote(acceptanceOf(name))
    if (value !== undefined) await records.writeNote(acceptanceOf(name), 0, 0, revision)
  }
}
