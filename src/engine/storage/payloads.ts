/**
 * Stores and loads what a key holds: its result, its input and its steps' values. A small payload is kept in the record,
 * which each write carries whole. A large one is written once, in chunks, and the record holds a reference to them.
 */

import { type KeyId, type KeyRecord, WHOLE } from '../../model/record.js'
import { PARTS_MARGIN_MS } from '../../model/states.js'
import type { Events } from '../events.js'
import {
  chunksOf,
  decodeChunk,
  encodeChunk,
  extentOf,
  isReference,
  type Reference,
  readReference,
  referenceTo,
} from './chunks.js'
import { LARGE_BYTES, type Records } from './records.js'
import { ANSWER, INPUT, payloadsOf, signalSlot } from './slots.js'
import { StoreStoppedError, UnreadableRecordError } from './store.js'
import { type Place, secretIdOf, type Vault } from './vault.js'

/** Of the values of one operation's steps together, and of its input. */
export const MOST_STEP_BYTES = 1024 * 1024
export const TOO_LARGE = `The values of one operation's steps may take ${MOST_STEP_BYTES} bytes together`

/** An open record holds values and an input up to this size in all. */
const MOST_INLINE_BYTES = 8 * 1024
/** A reference would take about as much room. */
const ALWAYS_INLINE_BYTES = 96

/** Chunks are written before their record, so they are given this much longer to live. */
const HEAD_START_MS = 3_600_000

interface SealOptions {
  /** The record as it stands now, if that is not the one that the payload is sealed for. */
  readonly latest?: KeyRecord | undefined
  /** The payload completes its key. */
  readonly isFinal?: boolean
  readonly secretId?: string | undefined
}

/** A payload that is ready to be stored. */
export interface Sealed {
  /** What goes into the record. */
  readonly payload: Uint8Array
  /** If there is one, it must have succeeded before the record is written. It can be tried again. */
  readonly saveChunks?: (() => Promise<void>) | undefined
}

/** A stored payload, whose size is known before it is loaded. */
export interface StoredPayload {
  readonly size: number
  /** Its first three bytes, at least. */
  readonly beginning: Uint8Array
  /** Undefined if it is no longer stored. Everybody who loads it shares one copy, which nobody may change. */
  load(): Promise<Uint8Array | undefined>
}

export function hasRoomFor(record: KeyRecord | undefined, value: Uint8Array): boolean {
  const sizeOf = (stored: Uint8Array | undefined): number => (stored ? (extentOf(stored) ?? stored).length : 0)
  // A batch has a limit of its own.
  const holders = record ? [...record.effects.filter(({ kind }) => kind !== 'batch'), ...record.signals] : []
  return holders.reduce((size, holder) => size + sizeOf(holder.value), value.length) <= MOST_STEP_BYTES
}

/** Whether a new operation's input is kept apart from its record. */
export function isLargeInput(plain: Uint8Array): boolean {
  return plain.length > MOST_INLINE_BYTES
}

/** A payload is known by the name of its effect. Whatever is unreadable is reported, and throws `UnreadableRecordError`. */
export class Payloads {
  private readonly loading = new Map<string, Promise<Uint8Array | undefined>>()
  /** The copies that somebody may still be using. */
  private readonly loaded = new Map<string, WeakRef<ArrayBuffer>>()
  private readonly collected = new FinalizationRegistry<string>((id) => {
    if (!this.loaded.get(id)?.deref()) this.loaded.delete(id)
  })

  constructor(
    private readonly records: Records,
    private readonly vault: Vault,
    private readonly events: Events,
  ) {}

  seal(
    record: KeyRecord,
    name: string,
    plain: Uint8Array,
    { latest = record, isFinal, secretId }: SealOptions = {},
  ): Sealed {
    if (plain.length <= roomIn(latest, name))
      return { payload: this.vault.seal(record, placeOf(name), plain, secretId) }
    const retentionMs = record.attempt?.terms.retentionMs ?? record.expiresAt - record.writtenAt
    return this.sealInChunks(record, name, plain, retentionMs + (isFinal ? HEAD_START_MS : PARTS_MARGIN_MS), secretId)
  }

  /** The payload is gone after `lifetime`, even if its record stays. */
  sealInChunks(record: KeyRecord, name: string, plain: Uint8Array, lifetime: number, secretId?: string): Sealed {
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
    return { payload: this.vault.seal(record, placeOf(name), packed, secretId), saveChunks }
  }

  /** Seals a verdict's payload as the attempt would have, and returns what goes into the record. */
  async saveForVerdict(record: KeyRecord, name: string, plain: Uint8Array, isDryRun = false): Promise<Uint8Array> {
    if (name !== WHOLE && !hasRoomFor(record, plain)) throw new RangeError(TOO_LARGE)
    const secretId = record.attempt?.terms.secretId
    const { payload, saveChunks } = this.seal(record, name, plain, { isFinal: name === WHOLE, secretId })
    try {
      if (!isDryRun) await saveChunks?.()
      return payload
    } catch (error) {
      // A stopped store takes verdicts, but no new notes.
      if (error instanceof StoreStoppedError) return this.vault.seal(record, placeOf(name), plain, secretId)
      throw error
    }
  }

  /** The same payload, bound to another record or under the first secret. Its chunks stay as they are. */
  reseal(from: KeyRecord, to: KeyRecord, name: string, stored: Uint8Array): Uint8Array {
    return this.vault.seal(to, placeOf(name), this.open(from, name, stored))
  }

  /** The record with every payload under the first secret. Undefined if it is so already. */
  reencrypt(record: KeyRecord): KeyRecord | undefined {
    const { attempt, payload, answer, input, effects, signals } = record
    const { secretId } = this.vault
    const isCurrent = payloadsOf(record).every(([, stored]) => secretIdOf(stored) === secretId)
    if (isCurrent && (!attempt || attempt.terms.secretId === secretId)) return undefined
    return {
      ...record,
      attempt: attempt && { ...attempt, terms: { ...attempt.terms, secretId } },
      payload: payload && this.reseal(record, record, WHOLE, payload),
      answer: answer && this.reseal(record, record, ANSWER, answer),
      input: input && this.reseal(record, record, INPUT, input),
      signals: signals.map((one) => ({
        ...one,
        value: one.value && this.reseal(record, record, signalSlot(one.name), one.value),
      })),
      effects: effects.map((one) => ({ ...one, value: one.value && this.reseal(record, record, one.name, one.value) })),
    }
  }

  locate(record: KeyRecord, stored: Uint8Array, name = WHOLE): StoredPayload {
    const plain = this.open(record, name, stored)
    if (!isReference(plain)) return { size: plain.length, beginning: plain, load: async () => plain }
    const reference = readReference(plain)
    const load = (): Promise<Uint8Array | undefined> =>
      this.loadShared(record.tenant, reference).catch((error) => this.report(record, error))
    return { size: reference.length, beginning: reference.beginning, load }
  }

  /** For a payload that an open key needs. */
  async loadWhole(record: KeyRecord, name: string, stored: Uint8Array): Promise<Uint8Array> {
    const plain = await this.locate(record, stored, name).load()
    return plain ?? this.report(record, new UnreadableRecordError('A part of what this key stores is missing'))
  }

  /** The first bytes of a key's result. Undefined if it has none, or that is unreadable, which its reader will report. */
  beginningOf(record: KeyRecord): Uint8Array | undefined {
    try {
      const plain = record.payload && this.vault.open(record, 'result', record.payload)
      return plain && isReference(plain) ? readReference(plain).beginning : plain
    } catch (error) {
      if (error instanceof UnreadableRecordError) return undefined
      throw error
    }
  }

  /** Frees the room of the chunks that `before` names, and `after` does not. */
  async discard(before: KeyRecord, after: KeyRecord): Promise<void> {
    const kept = new Set(this.chunksOf(after).map(({ key }) => key))
    const dropped = this.chunksOf(before).filter(({ key }) => !kept.has(key))
    await Promise.all(dropped.map((id) => this.records.dropChunk(id)))
  }

  discardResult(record: KeyRecord): Promise<void> {
    return this.discard(record, { ...record, payload: undefined, answer: undefined })
  }

  chunksOf(record: KeyRecord): KeyId[] {
    return payloadsOf(record).flatMap(([name, stored]) => {
      const extent = extentOf(stored) ?? (name === WHOLE ? this.hiddenExtentOf(record, stored) : undefined)
      return extent ? chunksOf(extent).map(({ id }) => id) : []
    })
  }

  /** Format 2 encrypted the whole of a result's reference, so only its secret shows its chunks. */
  private hiddenExtentOf(record: KeyRecord, stored: Uint8Array): ReturnType<typeof extentOf> {
    return this.vault.has(secretIdOf(stored)) ? extentOf(this.vault.open(record, 'result', stored)) : undefined
  }

  private open(record: KeyRecord, name: string, stored: Uint8Array): Uint8Array {
    try {
      return this.vault.open(record, placeOf(name), stored)
    } catch (error) {
      return this.report(record, error)
    }
  }

  private report(record: KeyRecord, error: unknown): never {
    if (error instanceof UnreadableRecordError) this.events.fault('record', error, record)
    throw error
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

/** A result is written once in any case, so only a listing or a refusal gains from keeping it apart. */
function roomIn({ input, effects, signals }: KeyRecord, name: string): number {
  if (name === WHOLE || name === ANSWER) return LARGE_BYTES
  const used = [...effects, ...signals].reduce((size, { value }) => size + (value?.length ?? 0), input?.length ?? 0)
  return Math.max(ALWAYS_INLINE_BYTES, MOST_INLINE_BYTES - used)
}

function placeOf(name: string): Place {
  if (name === WHOLE) return 'result'
  // Each name that is no step's is its place, after a NUL.
  return name.startsWith('\0') ? (name.slice(1) as Place) : `step ${name}`
}
