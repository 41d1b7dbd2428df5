/** `keys list` and `keys show`. */
import { once } from 'node:events'
import { type KeyJson, keyDetail, keyJson } from '../console/present.js'
import { pagesOf } from '../console/summary.js'
import type { KeyFilter, Keys } from '../keys/keys.js'
import { worksheetOf } from './keys-file.js'
import { type Flags, filterOf, find, reportUnreadable } from './keys-flags.js'
import { keysCsv, keysTable, keyText } from './keys-output.js'
import { wholeNumber } from './options.js'
import { printableJson } from './terminal.js'

interface ListFlags extends Flags, Pick<KeyFilter, 'state' | 'key' | 'search' | 'contradicted' | 'after'> {
  readonly operation?: string
  readonly limit?: string
  readonly csv?: true
  readonly worksheet?: true
}

export async function list(keys: Keys, flags: ListFlags): Promise<void> {
  const { json, csv, worksheet, key, search, contradicted, operation: operationId } = flags
  const state = flags.state ?? (worksheet && 'unknown')
  const limit = flags.limit ? wholeNumber('--limit', flags.limit, 1, 1e9) : json || csv || worksheet ? Infinity : 100
  const filter = { ...filterOf(flags), state, key, search, contradicted, operationId, after: flags.after, limit }
  const found: KeyJson[] = []
  let after: string | undefined
  let count = 0
  for await (const page of pagesOf(keys, filter)) {
    page.unreadable.forEach(reportUnreadable)
    for (const each of page.keys.map(keyJson)) {
      if (json) await write(`${count === 0 ? '[' : ','}\n${printableJson(each)}`)
      else found.push(each)
      count++
    }
    after = page.next
  }

  if (json) await write(count === 0 ? '[]\n' : '\n]\n')
  else if (csv || worksheet) for (const line of (csv ? keysCsv : worksheetOf)(found)) await write(line)
  else console.log(count === 0 ? 'No keys match.' : keysTable(found))
  if (after !== undefined) console.error(`There may be more. Add: --after ${after}`)
}

export async function show(keys: Keys, { tenant, json }: Flags, name = ''): Promise<void> {
  const found = await find(keys, name, tenant)
  const [key, other] = found
  if (!key) throw new Error(`There is no key ${name}${tenant ? ` for tenant ${tenant}` : ''}. It may have expired.`)
  if (other)
    throw new Error(
      `Several tenants have this key. Add --tenant with one of: ${found.map((one) => one.tenant).join(', ')}`,
    )
  const detail = await keyDetail(keys, key)
  console.log(json ? printableJson(detail, 2) : keyText(detail))
}

async function write(text: string): Promise<void> {
  if (!process.stdout.write(text)) await once(process.stdout, 'drain')
}
