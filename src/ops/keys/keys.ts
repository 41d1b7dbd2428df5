import { reportVerdict } from '../../engine/background/reconciler.js'
import type { ValueNote } from '../../engine/claiming/unique.js'
import type { Listener } from '../../engine/events.js'
import { infoOf, type KeyInfo } from '../../engine/key-info.js'
import { checkOptionNames } from '../../engine/options.js'
import { createParts } from '../../engine/parts.js'
import { STORE_OPTION_NAMES, type StoreOptions } from '../../engine/settings.js'
import { valueNoteOf } from '../../engine/storage/markers.js'
import { noteTenant } from '../../engine/storage/notes.js'
import { type KeyId, nameOf } from '../../engine/storage/store.js'
import type { StoredResponse } from '../../http/response.js'
import { current } from '../../model/claims.js'
import type { KeyRecord } from '../../model/record.js'
import { objectionTo, settle } from '../../model/verdicts.js'
import { type Census, takeCensus } from './census.js'
import {
  type CancelKeyOptions,
  type ChangeOptions,
  cancelKey,
  changeKey,
  checkSignature,
  type FreeOptions,
  freeKey,
  type KeyChange,
  type KeyParts,
  type MarkOptions,
  markKeyHandled,
  markKeyTaken,
  NOT_FOUND,
  statusOf,
} from './changes.js'
import { responseOf, resultOf, type Values, valuesOf } from './contents.js'
import { eraseKey, eraseTenant, type TenantErasure, type TenantErasureOptions } from './erasure.js'
import { type KeyFilter, type KeyPage, listKeys } from './listing.js'
import { type Outlook, outlookOf } from './outlook.js'
import { type Report, type ReportFilter, readReport } from './report.js'
import { type KeyVerdict, type ResolveOptions, sealedVerdict } from './verdict.js'

export type { Signature } from '../../model/overrides.js'
export type { KeyChange } from './changes.js'
export type { TenantErasure } from './erasure.js'
export type { KeyFilter, KeyPage } from './listing.js'
export type { KeyVerdict, Verdict } from './verdict.js'

/** The operator's side of a store: find keys, and settle the unknown ones. */
export class Keys {
  readonly #parts: KeyParts

  /** @internal */
  constructor(options: StoreOptions) {
    checkOptionNames('createKeys', options, STORE_OPTION_NAMES)
    this.#parts = createParts({ ...options, store: options.store?.forOperator ?? options.store })
  }

  subscribe(listener: Listener): () => void {
    return this.#parts.events.subscribe(listener)
  }

  /** Rejects unless the store takes a write. A read would pass on a store that is full or read-only. */
  async probe(): Promise<void> {
    const { records, runtime } = this.#parts
    await records.writeNote({ tenant: noteTenant('probe'), key: runtime.uuid() }, 0, 0, undefined)
  }

  /** Who sends no key, a bad one or a reused one, and which duplicates ran twice. */
  report(filter?: ReportFilter): Promise<Report> {
    return readReport(this.#parts.records, filter)
  }

  /** @internal The time on the store's clock. */
  async now(): Promise<number> {
    return (await this.#parts.records.readNote({ tenant: noteTenant('probe'), key: 'time' })).now
  }

  async get(id: KeyId): Promise<KeyInfo | undefined> {
    const record = await this.#read(id)
    return record && infoOf(record)
  }

  /** The stored response, or an unknown key's saved error. Throws without the secret that encrypted it. */
  async response(id: KeyId): Promise<StoredResponse | undefined> {
    const record = await this.#read(id)
    return record && responseOf(this.#parts.payloads, record)
  }

  /** @internal What a verdict on the key would have stored, even if the key was handed over. */
  async result(id: KeyId): Promise<StoredResponse | undefined> {
    const record = await this.#read(id)
    return record && resultOf(this.#parts.payloads, record)
  }

  /** @internal The status of that response, without loading its body. Undefined for a value. */
  async status(id: KeyId): Promise<number | undefined> {
    const record = await this.#read(id)
    return record && statusOf(this.#parts, record)
  }

  /** What a defined operation returned. Throws without the secret that encrypted it. */
  async value(id: KeyId): Promise<unknown> {
    return (await this.values(id))?.result?.()
  }

  /** What a finished step returned. Throws without the secret that encrypted it. */
  async stepValue(id: KeyId, step: string): Promise<unknown> {
    return (await this.values(id))?.steps.get(step)?.()
  }

  /** @internal From one read of the key, a function that opens each value that it has. */
  async values(id: KeyId): Promise<Values | undefined> {
    const record = await this.#read(id)
    return record && valuesOf(this.#parts.payloads, record)
  }

  /** @internal The other keys that have taken this one's value of `unique`, and have not been released. */
  async keysOfSameOrder(id: KeyId): Promise<string[]> {
    const { tenant, key, unique } = (await this.#read(id)) ?? { ...id, unique: undefined }
    if (unique === undefined) return []
    const { value } = await this.#parts.records.readNote<ValueNote>(valueNoteOf(tenant, unique))
    const others = (value?.keys ?? []).filter((other) => other !== key)
    const records = await Promise.all(others.map((other) => this.#read({ tenant, key: other })))
    return records.flatMap((record) => (record?.unique === unique && record.state !== 'released' ? record.key : []))
  }

  /** @internal What a retry would do now, and which changes would be taken. */
  outlook(id: KeyId): Promise<Outlook | undefined> {
    return outlookOf(this.#parts, id)
  }

  list(filter: KeyFilter = {}): Promise<KeyPage> {
    return listKeys(this.#parts.records, filter)
  }

  /** @internal Counts the keys that do not expire, and how many have reached each of these ages. */
  census(agesMs: readonly number[]): Promise<Census> {
    return takeCensus(this.#parts.records, agesMs)
  }

  /** Settles an unknown key, or its step that is in doubt. Of two verdicts, or a verdict and a late result, one wins. */
  async resolve(id: KeyId, given: KeyVerdict, options: ResolveOptions): Promise<KeyChange> {
    const { records, events } = this.#parts
    const signature = checkSignature(options)
    const seen = await records.read(id)
    const record = current(seen)
    if (!record) return NOT_FOUND
    const verdict = await sealedVerdict(this.#parts, record, given, { ...options, ...signature }, seen.now)

    const change = await changeKey(records, seen, options, (found, now) => {
      if (!found) return undefined
      // The payload is sealed for this operation, so it must not land on one that takes its place.
      const isReplaced = found.operationId !== record.operationId
      return objectionTo(found, verdict) ?? (isReplaced ? 'another-attempt' : settle(found, verdict, now))
    })
    if (change.done && !options.dryRun) reportVerdict(events, { written: true, record: change.key })
    return change
  }

  /**
   * Calls a key off. With `undo: true`, a process that defines its operation undoes the finished steps. With
   * `undo: false`, nothing more runs and nothing is undone. `noUndo` is how a refusal tells its reader to ask for that.
   */
  cancel(id: KeyId, options: CancelKeyOptions, noUndo = 'undo: false'): Promise<KeyChange> {
    return cancelKey(this.#parts, id, options, noUndo)
  }

  /** Frees a key that a stray 4xx completed, so that the same request runs again, with the same operation id. */
  free(id: KeyId, options: FreeOptions): Promise<KeyChange> {
    return freeKey(this.#parts, id, options)
  }

  /** Takes a key that the store has forgotten, so that every request under it is refused. It works on a stopped store. */
  markTaken(id: KeyId, options: MarkOptions): Promise<KeyChange> {
    return markKeyTaken(this.#parts, id, options)
  }

  /** Records that a person has dealt with a key's contradiction, which takes it off the list. It frees nothing. */
  markHandled(id: KeyId, options: ChangeOptions): Promise<KeyChange> {
    return markKeyHandled(this.#parts, id, options)
  }

  /** Removes the response, the labels, the path and what callers are told. The key stays as taken as it was, and keeps what it needs to resume. */
  erase(id: KeyId, options: ChangeOptions): Promise<KeyChange> {
    return eraseKey(this.#parts, id, options)
  }

  /** Erases each key of a tenant, and what else the store has about it. It can be run again. */
  eraseTenant(tenant: string, options: TenantErasureOptions): Promise<TenantErasure> {
    return eraseTenant(this.#parts, tenant, options)
  }

  /** Encrypts all that a key stores with the first secret, so that an older one can be retired. */
  async reencrypt(id: KeyId): Promise<KeyChange> {
    const { records, vault, payloads } = this.#parts
    if (!vault.secretId) throw new TypeError('There is no secret to encrypt with')
    return changeKey(records, await records.read(id), {}, (record) =>
      record?.state === 'running' ? 'running' : record && payloads.reencrypt(record),
    )
  }

  async #read(id: KeyId): Promise<KeyRecord | undefined> {
    return current(await this.#parts.records.read(id))
  }
}

/**
 * @example
 * const keys = createKeys({ store })
 * const { keys: held } = await keys.list({ state: 'unknown' })
 */
export function createKeys(options: StoreOptions): Keys {
  return new Keys(options)
}

/** The pages of a listing, up to `filter.limit` keys. A store may give a key again on the next page; this does not. */
export async function* pagesOf(keys: Keys, { limit = Infinity, ...filter }: KeyFilter): AsyncGenerator<KeyPage> {
  let { after } = filter
  let previous = new Set<string>()
  for (let left = limit; left > 0; ) {
    const page = await keys.list({ ...filter, after, limit: Math.min(left, 2000) })
    const fresh = page.keys.filter((key) => !previous.has(nameOf(key)))
    yield { ...page, keys: fresh }
    if (page.next === undefined) return
    previous = new Set(page.keys.map(nameOf))
    left -= fresh.length
    after = page.next
  }
}
