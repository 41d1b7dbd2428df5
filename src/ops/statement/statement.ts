/** The paid lines of a statement, and what the store says to each. They are kept in columns, so that a million fit. */
import { crc32 } from 'node:zlib'
import { LIKENESS, type OnDamage, RUNNING, recordsIn } from '../../engine/find.js'
import { isStorableName, nameOf, type RowQuery } from '../../engine/storage/store.js'
import { idsOf } from '../../engine/trail.js'
import { current } from '../../model/claims.js'
import type { KeyRecord } from '../../model/record.js'
import type { KeyParts } from '../keys/changes.js'
import { inParallel } from '../keys/parallel.js'
import { Numbers, Texts } from './columns.js'
import { type Against, findingOn, type PaidEffect, RESULTS, type Result } from './findings.js'

export interface PaidLine {
  /** Its number in the file. */
  readonly line: number
  readonly match: string
  /** Whatever else was added with it. */
  readonly note: string
  readonly result: Result
  /** Undefined if no key matches, or several do. */
  readonly effect: PaidEffect | undefined
  /** What the key said before the line was found to be one of several. */
  readonly alone: Result
  /** For `settles`. */
  readonly doubt: LineDoubt | undefined
}

interface LineDoubt {
  readonly attemptId: string | undefined
  /** Otherwise the verdict gives a value. */
  readonly needsResponse: boolean
}

interface CompareOptions {
  readonly tenant: string | undefined
  readonly onDamage: OnDamage
  onProgress(text: string): void
}

const LINES_IN_A_QUERY = 250
const ROWS_IN_A_PAGE = 500
const NO_EFFECT = -1

export class Statement {
  private readonly lines = new Numbers()
  private readonly matches = new Texts()
  private readonly notes = new Texts()
  private readonly numbers = new Numbers()
  private readonly effects = new Texts()
  private readonly doubts = new Map<number, LineDoubt>()
  private effectPlaces = new Int32Array()
  private results = new Uint8Array()
  private likenesses = new Uint8Array()
  private doubles = new Uint8Array()

  constructor(private readonly against: Against) {}

  get length(): number {
    return this.lines.length
  }

  add(line: number, match: string, note: string): void {
    this.lines.add(line)
    this.matches.add(match)
    this.notes.add(note)
    this.numbers.add(this.against.numberOf(match))
  }

  /** In the order of the file. */
  *paidLines(isWanted: (result: Result) => boolean = () => true): Generator<PaidLine> {
    for (const [at, line] of this.lines.all().entries()) {
      const result = this.resultAt(at)
      if (!isWanted(result)) continue
      const [match, note, alone] = [this.matches.at(at), this.notes.at(at), RESULTS[this.results[at] ?? 0] as Result]
      yield { line, match, note, result, effect: this.effectAt(at), alone, doubt: this.doubts.get(at) }
    }
  }

  counts(): Map<Result, number> {
    const counts = new Map(RESULTS.map((result) => [result, 0]))
    for (const at of this.lines.all().keys()) counts.set(this.resultAt(at), (counts.get(this.resultAt(at)) ?? 0) + 1)
    return counts
  }

  /** Reads the store, and writes nothing. */
  async compare(parts: KeyParts, { tenant, onDamage, onProgress }: CompareOptions): Promise<void> {
    const { against, length } = this
    const numbers = this.numbers.all()
    this.effectPlaces = new Int32Array(length).fill(NO_EFFECT)
    this.results = new Uint8Array(length)
    this.likenesses = new Uint8Array(length)
    // In the order of the index, a key is read once for all the lines that share its number.
    const order = orderOf(numbers, (at) => this.matches.at(at) !== '')
    const offer = (record: KeyRecord | undefined, among: Uint32Array): void => {
      if (record && record.tenant === (tenant ?? record.tenant)) this.judge(parts, record, among)
    }
    async function search(query: Omit<RowQuery, 'limit'>, among: Uint32Array, done?: (keys: number) => void) {
      for await (const page of recordsIn(parts.records, query, onDamage, query.anyLookup && ROWS_IN_A_PAGE)) {
        for (const record of page) offer(record, among)
        done?.(page.length)
      }
    }

    let count = 0
    if (against.kind === 'key' && tenant === undefined) {
      const done = (keys: number): void => {
        count += keys
        onProgress(`Read ${count.toLocaleString('en')} keys`)
      }
      if (order.length > 0) await search({ keysOnly: true }, order, done)
      return this.findDoubles()
    }
    // A key that leaves this listing is filed by then, so it comes first.
    if (against.kind !== 'key') await search(RUNNING, order)
    const batches = runsOf(order, numbers, LINES_IN_A_QUERY)
    const takeTurns = async (): Promise<void> => {
      for (const batch of batches) {
        if (against.kind === 'key' && tenant !== undefined) {
          const keys = Array.from(batch, (at) => this.matches.at(at)).filter(isStorableName)
          await inParallel(keys, async (key) => offer(current(await parts.records.read({ tenant, key })), batch))
        } else await search({ anyLookup: [...new Set(Array.from(batch, (at) => numbers[at] as number))] }, batch)
        count += batch.length
        onProgress(`Compared ${count.toLocaleString('en')} of ${order.length.toLocaleString('en')} lines`)
      }
    }
    // The store works on one batch while this process works on another.
    await Promise.all([takeTurns(), takeTurns()])
    this.findDoubles()
  }

  /** `among` are places of lines, in the order of their numbers. */
  private judge(parts: KeyParts, record: KeyRecord, among: Uint32Array): void {
    const ids = idsOf(record)
    for (const number of new Set(this.against.numbersOf(record, ids))) {
      for (const at of placesOf(number, among, this.numbers.all())) {
        const named = this.against.match(record, ids, this.matches.at(at))
        const best = this.likenesses[at] ?? LIKENESS.none
        if (!named || named.likeness < best) continue
        const earlier = named.likeness === best && this.effectAt(at)
        const isShared = earlier !== false && (!earlier || nameOf(earlier) !== nameOf(record))
        const { result, effect } = isShared ? SEVERAL_KEYS : findingOn(parts, record, ids, named.ids)
        this.likenesses[at] = named.likeness
        this.results[at] = RESULTS.indexOf(result)
        this.effectPlaces[at] = effect ? this.effects.add(textOf(effect)) : NO_EFFECT
        if (result !== 'settles') continue
        const needsResponse = effect?.step === undefined && record.attempt?.terms.kind === 'http'
        this.doubts.set(at, { attemptId: record.doubt?.attemptId ?? record.attempt?.id, needsResponse })
      }
    }
  }

  private findDoubles(): void {
    const isOneEffect = (at: number): boolean =>
      this.effectPlaces[at] !== NO_EFFECT && this.resultAt(at) !== 'ambiguous'
    const textAt = (at: number): string => this.effects.at(this.effectPlaces[at] as number)
    const hashes = this.lines.all().map((_, at) => (isOneEffect(at) ? crc32(textAt(at)) : 0))
    const doubles = new Uint8Array(this.length)
    for (const run of runsOf(orderOf(hashes, isOneEffect), hashes, 1)) {
      if (run.length === 1) continue
      const firsts = new Map<string, number>()
      for (const at of run) {
        const first = firsts.get(textAt(at))
        if (first === undefined) firsts.set(textAt(at), at)
        else doubles[first] = doubles[at] = 1
      }
    }
    this.doubles = doubles
  }

  private resultAt(at: number): Result {
    return this.doubles[at] ? 'paid-twice' : (RESULTS[this.results[at] ?? 0] as Result)
  }

  private effectAt(at: number): PaidEffect | undefined {
    const place = this.effectPlaces[at] ?? NO_EFFECT
    if (place === NO_EFFECT) return undefined
    const [tenant, key, step, operationId] = JSON.parse(this.effects.at(place))
    return { tenant, key, step: step ?? undefined, operationId: operationId ?? undefined }
  }
}

const SEVERAL_KEYS = { result: 'ambiguous', effect: undefined } as const

function textOf({ tenant, key, step, operationId }: PaidEffect): string {
  return JSON.stringify([tenant, key, step, operationId])
}

/** The wanted places, in the order of their numbers. */
function orderOf(numbers: Uint32Array, isWanted: (at: number) => boolean): Uint32Array {
  const places = numbers.map((_, at) => at).filter(isWanted)
  return places.sort((one, other) => (numbers[one] as number) - (numbers[other] as number))
}

/** Cuts an order into runs of at least `least` places, and never between two that have one number. */
function* runsOf(order: Uint32Array, numbers: Uint32Array, least: number): Generator<Uint32Array> {
  const numberAt = (index: number): number | undefined => numbers[order[index] as number]
  for (let start = 0, end = 0; start < order.length; start = end) {
    end = Math.min(start + least, order.length)
    while (end < order.length && numberAt(end) === numberAt(end - 1)) end++
    yield order.subarray(start, end)
  }
}

function placesOf(number: number, order: Uint32Array, numbers: Uint32Array): Uint32Array {
  const countBelow = (bound: number): number => {
    let [low, high] = [0, order.length]
    while (low < high) {
      const middle = (low + high) >>> 1
      if ((numbers[order[middle] as number] as number) < bound) low = middle + 1
      else high = middle
    }
    return low
  }
  return order.subarray(countBelow(number), countBelow(number + 1))
}
