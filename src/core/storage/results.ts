import type { KeyRecord } from '../model/record.js'
import {
  chunksOf,
  decodeChunk,
  encodeChunk,
  isReference,
  type Reference,
  readReference,
  referenceTo,
} from './chunks.js'
import { LARGE_BYTES, type Records } from './records.js'
import { type KeyId, StoreStoppedError } from './store.js'
import type { Vault } from './vault.js'

/** Chunks are written before their record, so they are given this much longer to live. */
const HEAD_START_MS = 3_600_000

/** A result that is ready to be stored. */
interface SealedResult {
  /** What goes into the record. */
  readonly payload: Uint8Array
  /** If there is one, it must have succeeded before the record is written. It can be tried again. */
  readonly saveChunks?: () => Promise<void>
}

/** A stored result, whose size is known before it is loaded. */
export interface StoredResult {
  readonly size: number
  /** Whether loading it reads the store. */
  readonly isChunked: boolean
  /** Its first three bytes, at least. */
  readonly beginning: Uint8Array
  /** Undefined if it is no longer stored. Everybody who loads it shares one copy, which nobody may change. */
  load(): Promise<Uint8Array | undefined>
}

/** Stores and loads keys' results: a small one in its record, and a large one in chunks. */
export class Results {
  private readonly loading = new Map<string, Promise<Uint8Array | undefined>>()
  /** The copies that somebody may still be using. */
  private readonly loaded = new Map<string, WeakRef<ArrayBuffer>>()
  private readonly collected = new FinalizationRegistry<string>((id) => {
    if (!this.loaded.get(id)?.deref()) this.loaded.delete(id)
  })

  constructor(
    private readonly records: Records,
    private readonly vault: Vault,
  ) {}

  /** `lifetime` is how long from now the record may need it. */
  seal(record: KeyRecord, plain: Uint8Array, lifetime: number, secretId?: string): SealedResult {
    if (plain.length > LARGE_BYTES) return this.sealInChunks(record, plain, lifetime + HEAD_START_MS, secretId)
    return { payload: this.vault.seal(record, 'result', plain, secretId) }
  }

  /** The result is gone after `lifetime`, even if its record stays. */
  sealInChunks(record: KeyRecord, plain: Uint8Array, lifetime: number, secretId?: string): SealedResult {
    const { records } = this
    const packed = referenceTo(plain)
    const reference = readReference(packed)
    const unsaved = new Set(chunksOf(reference))
    const sent = new Set<unknown>()
    const saveChunks = async (): Promise<void> => {
      const saves = [...unsaved].map((chunk) =>
        records.inTurn(record.tenant, chunk.length, async () => {
          const hasLanded = sent.has(chunk) && (await records.readChunk(chunk.id)) !== undefined
          sent.add(chunk)
          if (!hasLanded) await records.writeChunk(chunk.id, encodeChunk(reference, chunk, plain), lifetime)
          unsaved.delete(chunk)
        }),
      )
      await Promise.all(saves)
    }
    return { payload: this.vault.seal(record, 'result', packed, secretId), saveChunks }
  }

  /** Seals a verdict's result as the attempt would have, and returns the payload for the record. */
  async saveForVerdict(record: KeyRecord, plain: Uint8Array): Promise<Uint8Array> {
    const { retentionMs = record.expiresAt - record.writtenAt, secretId } = record.attempt?.terms ?? {}
    const { payload, saveChunks } = this.seal(record, plain, retentionMs, secretId)
    try {
      await saveChunks?.()
      return payload
    } catch (error) {
      // A stopped store takes verdicts, but no new notes.
      if (error instanceof StoreStoppedError) return this.vault.seal(record, 'result', plain, secretId)
      throw error
    }
  }

  /** Throws `UnreadableRecordError` if the payload cannot be decrypted. */
  locate(record: KeyRecord, payload: Uint8Array): StoredResult {
    const plain = this.vault.open(record, 'result', payload)
    if (!isReference(plain)) return { size: plain.length, isChunked: false, beginning: plain, load: async () => plain }
    const reference = readReference(plain)
    const { length: size, beginning } = reference
    return { size, isChunked: true, beginning, load: () => this.loadShared(record.tenant, reference) }
  }

  /** Frees the room that a payload's chunks take, once its record no longer names them. */
  async discard(record: KeyRecord, payload: Uint8Array): Promise<void> {
    for (const id of this.chunksNamedBy(record, payload)) await this.records.dropChunk(id)
  }

  /** Throws `UnreadableRecordError` if the payload cannot be decrypted. */
  chunksNamedBy(record: KeyRecord, payload: Uint8Array): KeyId[] {
    const plain = this.vault.open(record, 'result', payload)
    return isReference(plain) ? chunksOf(readReference(plain)).map(({ id }) => id) : []
  }

  private async loadShared(tenant: string, reference: Reference): Promise<Uint8Array | undefined> {
    const { id } = reference
    const inUse = this.loaded.get(id)?.deref()
    if (inUse) return Buffer.from(inUse)
    const load = this.loading.get(id) ?? this.load(tenant, reference).finally(() => this.loading.delete(id))
    this.loading.set(id, load)
    return load
  }

  private async load(tenant: string, reference: Reference): Promise<Uint8Array | undefined> {
    const { records } = this
    const whole = Buffer.allocUnsafeSlow(reference.length)
    const reads = chunksOf(reference).map(async (chunk) => {
      const body = await records.inTurn(tenant, chunk.length, () => records.readChunk(chunk.id))
      if (body) whole.set(decodeChunk(reference, chunk, body), chunk.start)
      return body !== undefined
    })
    if ((await Promise.all(reads)).includes(false)) return undefined
    this.loaded.set(reference.id, new WeakRef(whole.buffer))
    this.collected.register(whole.buffer, reference.id)
    return whole
  }
}
