/**
 * Each value of a route's `unique` has a note that lists the keys which have taken it. Whether one of them still holds
 * it is read from that key's record, so nothing has to be written to free a value.
 *
 * A claim is written first, and then always writes the note anew, by compare-and-swap. So a rival who saw that key
 * released cannot take the value over once the key has taken it again.
 */
import { current } from '../../model/claims.js'
import { isKept, type KeyRecord, type Snapshot } from '../../model/record.js'
import { DAY } from '../../model/states.js'
import { awaitsLateResult, holdsValue } from '../../model/unique.js'
import type { Parts } from '../parts.js'
import { lifetimeBeside, sentKeyOf, valueNoteOf } from '../storage/markers.js'
import { readFenced, type Twin } from './aliases.js'
import type { Namings } from './namings.js'
import { type Alias, isSameRequest, preparation, type WorkRequest } from './request.js'
import type { Service } from './service.js'

/** Each costs a claim of the same value one more read. */
const MOST_TAKERS = 16

/** The latest key comes first. The others have run in observe mode, or may yet get a late result. */
export interface ValueNote {
  readonly keys: readonly string[]
  /** More keys held it than can be listed, so it counts as held for as long as the note lasts. */
  readonly isCrowded?: true | undefined
}

/** A key that has taken the value, and has not been used for another since. */
interface Taker {
  readonly seen: Snapshot
  readonly record: KeyRecord
  /** The stored name of its tenant. */
  readonly alias: Alias
  readonly holds: boolean
}

/** Reads a response's status from its first bytes. Only the HTTP flow knows how. */
export type StatusIn = (beginning: Uint8Array) => number | undefined

export interface Taking {
  /** Set if another key holds the value. It is a twin if it has the same request. */
  readonly rival?: Twin | { readonly kind: 'duplicate' } | undefined
  readonly onSaved?: ((record: KeyRecord) => Promise<void>) | undefined
}

export class UniqueValues {
  constructor(
    private readonly parts: Pick<Parts, 'records' | 'payloads'>,
    private readonly service: Service,
    private readonly namings: Namings,
    private readonly statusIn: StatusIn | undefined,
  ) {}

  /** Takes the value for a claim that is written. In observe mode it does so beside any rival. Rejects if the store fails. */
  async take(request: WorkRequest, own: KeyRecord, value: string): Promise<Taking> {
    const { records } = this.parts
    const id = valueNoteOf(own.tenant, value)
    let note: ValueNote = { keys: [own.key] }
    let lifetime = lifetimeBeside(own)
    let rival: Taking['rival']
    let seen = await records.writeNote(id, note, lifetime, undefined)
    while (!seen.written) {
      const listed = await this.takersIn(seen.value, value, ownNameOf(own), own.key)
      const others = listed.filter(({ record }) => !this.redirected(record, request))
      rival = await rivalAmong(others, seen.value, request)
      if (rival && !request.observed) return { rival }
      const holders = others.filter(({ holds }) => holds)
      const kept = [...holders, ...others.filter(({ holds, record }) => !holds && awaitsLateResult(record))]
      const isCrowded = seen.value?.isCrowded || holders.length >= MOST_TAKERS || undefined
      note = { keys: [own.key, ...kept.map(({ record }) => record.key)].slice(0, MOST_TAKERS), isCrowded }
      lifetime = Math.max(...[own, ...kept.map(({ record }) => record)].map(lifetimeBeside))
      seen = await records.writeNote(id, note, lifetime, seen.revision)
    }

    // The note goes first, so of two requests that race under two names of one tenant, at least one sees the other.
    // A naming may have been added since the claim, so it is the note's fence that counts.
    const aliases = request.aliasesUnder?.((await this.namings.at(seen.fence)).namings) ?? []
    if (aliases.length > 0) rival ??= await this.rivalUnder(aliases, request, value)
    const { revision } = seen
    const onSaved = async (saved: KeyRecord): Promise<void> => {
      // Callers who fail to log in must not fill the store, so the note lasts no longer than a key that is kept briefly.
      const isOver = note.keys.length === 1 && !isKept(saved) && !awaitsLateResult(saved)
      const isBrief = lifetimeBeside(saved) < (own.attempt?.terms.retentionMs ?? 0) / 2
      if (isOver && isBrief) await records.writeNote(id, note, lifetimeBeside(saved), revision)
    }
    return { rival, onSaved }
  }

  /** For a key that has been handed over, since its operation may have a longer retention than its route. */
  outlast(record: KeyRecord, value: string): Promise<void> {
    const until = record.writtenAt + lifetimeBeside(record)
    return this.parts.records.extend(valueNoteOf(record.tenant, value), until - DAY, until)
  }

  /**
   * The key that holds this one's value for the same request, unless this one may have run too. A key that its note does
   * not list has started no work, though its process may have died before it could say so.
   */
  async originalOf(own: KeyRecord): Promise<Twin | undefined> {
    if (own.unique === undefined) return undefined
    const { value: note } = await this.parts.records.readNote<ValueNote>(valueNoteOf(own.tenant, own.unique))
    if (own.state !== 'released' && (note?.isCrowded || note?.keys.includes(own.key))) return undefined
    const takers = await this.takersIn(note, own.unique, ownNameOf(own), own.key)
    const original = takers.find(({ holds, record }) => holds && record.fingerprint === own.fingerprint)
    return original && twinOf(original)
  }

  private async rivalUnder(aliases: readonly Alias[], request: WorkRequest, value: string): Promise<Taking['rival']> {
    const look = async (alias: Alias): Promise<Taking['rival']> => {
      const { value: note } = await this.parts.records.readNote<ValueNote>(valueNoteOf(alias.tenant, value))
      const listed = (await this.takersIn(note, value, alias)).filter(
        ({ record }) => record.rules?.naming === alias.naming && !this.service.disowns(record),
      )
      for (const { record } of listed) await preparation(request, record)
      // This very key and request have been looked for there already.
      const takers = listed.filter(({ record }) => record.key !== request.key || !isSameRequest(request, record))
      // A name that stood for other accounts too counts as well, since the order may have been this one's.
      return takers.length > 0 ? rivalAmong(takers, note, request) : undefined
    }
    return (await Promise.all(aliases.map(look))).find(Boolean)
  }

  private async takersIn(note: ValueNote | undefined, value: string, alias: Alias, except = ''): Promise<Taker[]> {
    const { records } = this.parts
    const read = async (key: string): Promise<Taker[]> => {
      const seen = await readFenced(records, { tenant: alias.tenant, key })
      const record = current(seen)
      if (record?.unique !== value) return []
      return [{ seen, record, alias, holds: holdsValue(record, this.statusOf(record)) }]
    }
    return (await Promise.all((note?.keys ?? []).filter((key) => key !== except).map(read))).flat()
  }

  private statusOf(record: KeyRecord): number | undefined {
    const beginning = this.parts.payloads.beginningOf(record)
    return beginning && this.statusIn?.(beginning)
  }

  /** A key that sent this very request on to another URL hands the value on with it. */
  private redirected(record: KeyRecord, { sentKey }: WorkRequest): boolean {
    const status = sentKey === sentKeyOf(record.key) && this.statusOf(record)
    return status === 307 || status === 308
  }
}

async function rivalAmong(
  takers: readonly Taker[],
  note: ValueNote | undefined,
  request: WorkRequest,
): Promise<Taking['rival']> {
  const holders = takers.filter(({ holds }) => holds)
  for (const { record } of holders) await preparation(request, record)
  const original = holders.find(({ record }) => isSameRequest(request, record))
  if (original) return twinOf(original)
  return holders.length > 0 || note?.isCrowded ? { kind: 'duplicate' } : undefined
}

function twinOf({ alias, seen }: Taker): Twin {
  return { kind: 'twin', alias, seen }
}

function ownNameOf({ tenant, rules }: KeyRecord): Alias {
  return { tenant, naming: rules?.naming ?? '', isSameAccount: true }
}
