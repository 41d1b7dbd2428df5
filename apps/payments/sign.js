// Prints the headers that sign one request, for `unavez check --sign`. The argument is the partner's number: 1 or 2.
// It runs once for each request, so it is plain JavaScript that starts at once. It is also a whole signer to copy.
import { hash, randomUUID, sign } from 'node:crypto'
import { readFileSync } from 'node:fs'
import { join } from 'node:path'
import { buffer } from 'node:stream/consumers'

const { DATA_DIR, REQUEST_METHOD, REQUEST_PATH } = process.env
const file = join(DATA_DIR || 'data', 'credentials.json')
const partner = JSON.parse(new TextDecoder().decode(readFileSync(file))).partners[Number(process.argv[2] ?? 1) - 1]
if (!partner) throw new Error(`${file} has no partner number ${process.argv[2]}`)

const timestamp = Math.floor(Date.now() / 1000)
const nonce = randomUUID()
const text = [REQUEST_METHOD, REQUEST_PATH, timestamp, nonce, hash('sha256', await buffer(process.stdin))].join('\n')

console.log(`X-Partner-Id: ${partner.id}`)
console.log(`X-Timestamp: ${timestamp}`)
console.log(`X-Nonce: ${nonce}`)
console.log(`X-Signature: ${sign('sha256', Buffer.from(text), partner.privateKeyPem).toString('base64')}`)
