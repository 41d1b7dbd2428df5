/** What an operator's counts need to know of a key that does not expire. A store counts keys by it, as their tally. */

import { queueOf } from '../model/follow-up.js'
import { hasUnhandledContradiction, isKept, type KeyRecord, type State } from '../model/record.js'
import { infoOf } from './key-info.js'
import type { KeyId } from './storage/store.js'

const LONGEST_TALLY = 1000
const UUID = /[\da-f]{8}(-[\da-f]{4}){3}-[\da-f]{12}/gi
const WORD = /[^-_ .:/]+/g

export interface Standing {
  readonly state: State
  readonly cause: string
  /** Where a defined operation is resumed from, or a signal waits for one. Empty for any other key. */
  readonly queue: string
  /** The step in doubt, with no ids in its name, and its route. Empty if there is none. */
  readonly step: string
  readonly route: string
  /** It has a contradiction that nobody has handled. */
  readonly isContradicted: boolean
}

export function standingOf(record: KeyRecord): Standing {
  const { state, cause = '', stepInDoubt, attempt } = infoOf(record)
  const queue = attempt?.isDefined || state === 'released' ? queueOf(record) : ''
  const [step, route] = stepInDoubt === undefined ? ['', ''] : [withoutIds(stepInDoubt, record), attempt?.route ?? '']
  return { state, cause, queue, step, route, isContradicted: hasUnhandledContradiction(record) }
}

/** A running key has no tally, because its lease can lapse without a write. Keys with none are read one by one. */
export function tallyOf(record: KeyRecord): string | undefined {
  if (record.state === 'running' || !isKept(record)) return undefined
  const { state, cause, queue, step, route, isContradicted } = standingOf(record)
  const tally = JSON.stringify([state, cause, queue, step, route, ...(isContradicted ? [true] : [])])
  return Buffer.byteLength(tally) <= LONGEST_TALLY ? tally : undefined
}

export function standingIn(tally: string): Standing {
  const [state, cause, queue, step, route, isContradicted = false] = JSON.parse(tally)
  return { state, cause, queue, step, route, isContradicted }
}

/** `transfer-17` and `transfer-18` are both `transfer-*`. */
export function withoutIds(step: string, { key, tenant }: KeyId): string {
  return [key, tenant]
    .reduce(withoutWords, step)
    .replace(UUID, '*')
    .replace(WORD, (word) => (/^\p{L}+$/u.test(word) ? word : `${/^\p{L}{3,}(?=\d+$)/u.exec(word)?.[0] ?? ''}*`))
    .replace(/\*([-_ .:/]+\*)+/g, '*')
}

/** Hides `text` where it is some of the words of a longer name. The key `k` leaves the step `book` as it is. */
function withoutWords(name: string, text: string): string {
  if (name === text || !name.includes(text)) return name
  const escaped = text.replace(/[\\^$.*+?()[\]{}|]/g, '\\$&')
  return name.replace(new RegExp(`(?<!\\p{L})${escaped}(?!\\p{L})`, 'gu'), '*')
}
