/** What the wide table sends. Each large input takes about 250 kB. */
import type { Body } from '../load.js'
import { type Order, pay } from '../payment.js'

export const LARGE_BYTES = 250_000

/** As many items as fill `bytes` of JSON. */
export function itemsOf<Item>(item: (at: number) => Item, bytes = LARGE_BYTES): Item[] {
  const items: Item[] = []
  for (let size = 0; size < bytes; size += Buffer.byteLength(JSON.stringify(items.at(-1))) + 1)
    items.push(item(items.length))
  return items
}

/** Numbers in no order. */
const scattered = (at: number): number => Math.imul(at + 1, 2_654_435_761) >>> 0

export const lineOf = (at: number): object => ({
  sku: `SKU-${scattered(at).toString(36)}`,
  quantity: 1 + (at % 7),
  price: (scattered(at) % 100_000) / 100,
  description: 'Café de Nariño, 500 g',
  tax: { rate: 0.19, included: at % 2 === 0 },
})
export const LINES = itemsOf(lineOf)

const treeOf = (depth: number): object => (depth ? { right: treeOf(depth - 1), left: treeOf(depth - 1) } : { id: 1000 })
const fieldOf = (at: number): string => `lines%5B${at}%5D%5Bsku%5D=Caf%C3%A9+${scattered(at)}`

const json = (rest: object): Body => ({
  type: 'application/json',
  before: '{"reference":"',
  after: `",${JSON.stringify(rest).slice(1)}`,
})
const form = (fields: readonly string[]): Body => ({
  type: 'application/x-www-form-urlencoded',
  before: 'reference=',
  after: `&${fields.join('&')}`,
})
const partOf = (name: string): string => `--part\r\ncontent-disposition: form-data; name=${name}\r\n\r\n`

export const LARGE_ANSWER = { body: json({ wantsLines: true }), leastBytes: LARGE_BYTES }
export const LARGE_BOTH_WAYS = { body: json({ wantsLines: true, lines: LINES }), leastBytes: LARGE_BYTES }

export const BODIES: Record<string, Body> = {
  'Large JSON, records': json({ lines: LINES }),
  'Large JSON, numbers': json({ rates: itemsOf((at) => scattered(at) / 1000) }),
  'Large JSON, one wide object': json(Object.fromEntries(itemsOf((at) => [`account-${scattered(at)}`, at]))),
  'Large JSON, a deep tree': json(treeOf(13)),
  'Large JSON, text with escapes': json({ note: itemsOf((at) => `Línea "${at}"\t€ 支払い\n`).join('') }),
  'A small form': form(Array.from({ length: 8 }, (_, at) => fieldOf(at))),
  'A large form': form(itemsOf(fieldOf)),
  'A large upload': {
    type: 'multipart/form-data; boundary=part',
    before: partOf('"reference"'),
    after: `\r\n${partOf('"file"; filename="lines.txt"')}${itemsOf(fieldOf).join('\r\n')}\r\n--part--\r\n`,
  },
}

/** The handler behind every route. */
export function answerTo(given: unknown): object {
  const order = given as Order & { readonly wantsLines?: boolean }
  return order.wantsLines ? { ...pay(order), lines: LINES } : pay(order)
}
