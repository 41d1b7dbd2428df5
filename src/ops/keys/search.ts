/** What a text that a person typed or pasted may stand for, and whether a key has it. */

import { matchIn } from '../../engine/find.js'
import { lookupOf, lookupOfId } from '../../engine/storage/filing.js'
import { idsOf, plainId } from '../../engine/trail.js'
import { uuidOf } from '../../model/bytes.js'
import type { KeyRecord } from '../../model/record.js'

/** A search for a whole key, id, reference or label. */
export class ExactSearch {
  /** The names that the key may have, the likeliest first. */
  readonly names: readonly string[]
  /** Any other key that matches is filed under one of these. */
  readonly lookups: readonly number[]
  private readonly readings: readonly string[]
  private readonly values: ReadonlySet<string>
  /** The text as `name=value`. */
  private readonly label: { readonly name: string; readonly values: ReadonlySet<string> } | undefined

  constructor(text: string) {
    this.readings = readingsOf(text)
    this.names = [...new Set(this.readings.flatMap(spellingsOf))]
    this.values = valuesOf(text)
    const [name = '', value] = text.split(/=(.*)/s, 2)
    this.label = value === undefined ? undefined : { name: bare(name).toLowerCase(), values: valuesOf(value) }
    const values = [...this.values, ...(this.label?.values ?? [])]
    this.lookups = [...new Set([...this.readings.map(lookupOfId), ...values.map(lookupOf)])]
  }

  matches(record: KeyRecord): boolean {
    const { names, readings, values, label } = this
    const isLabel = ([name, value]: [string, string]): boolean =>
      values.has(value.toLowerCase()) || (name.toLowerCase() === label?.name && label.values.has(value.toLowerCase()))
    if (names.includes(record.key) || Object.entries(record.labels).some(isLabel)) return true
    return readings.some((reading) => hasId(reading, record))
  }
}

export function hasId(text: string, record: KeyRecord): boolean {
  return matchIn(record, idsOf(record), text) !== undefined
}

/** So many hexadecimal digits are part of an id, whose hyphens mean nothing. */
const PART_OF_ID = /^[\da-f]{8,}$/

/** Gives what says whether a key has the text anywhere that a person could have seen it. */
export function mentionsOf(text: string): (record: KeyRecord) => boolean {
  const readings = readingsOf(text.toLowerCase())
  const digits = readings.map(plainId).find((plain) => PART_OF_ID.test(plain))
  const hasIt = (found: string): boolean =>
    readings.some((reading) => found.toLowerCase().includes(reading)) ||
    (digits !== undefined && plainId(found).includes(digits))
  return (record) =>
    [record.key, record.tenant, record.request ?? '', ...Object.values(record.labels)].some(hasIt) ||
    idsOf(record).some(({ id, reference = '' }) => hasIt(id) || hasIt(reference))
}

/** As it was typed, and without what a log line, a header or a ticket puts around it. */
function readingsOf(text: string): string[] {
  return [...new Set([text.trim(), bare(text)])].filter(Boolean)
}

function bare(text: string): string {
  return text.replace(/^[\s#"'`“‘«]+|(?<![\s"'`”’»,;.])[\s"'`”’»,;.]+$/g, '')
}

function spellingsOf(text: string): string[] {
  const plain = plainId(text)
  const forms = /^[\da-f]{32}$/.test(plain) ? [uuidOf(plain), plain] : [text]
  return [text, ...forms.flatMap((form) => [form.toLowerCase(), form.toUpperCase()])]
}

/** A label's value matches in any case. */
function valuesOf(text: string): Set<string> {
  return new Set(
    readingsOf(text)
      .flatMap(spellingsOf)
      .map((value) => value.toLowerCase()),
  )
}
