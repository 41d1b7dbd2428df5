/** The top of `/docs/`, in Markdown: all that a partner needs for a first payout. */
import { PATHS } from './paths.js'
import { signedText, TOLERANCE_SECONDS } from './signatures.js'

const BODY = '{"phoneNumber":"3001234567","amount":50000}'
const SIGNED = signedText('POST', PATHS.PAYOUT, '1772370000', 'a1b2c3', Buffer.from(BODY))

const PROGRAM = `import { createHash, randomUUID, sign } from 'node:crypto'
import { readFileSync } from 'node:fs'

const [origin, key] = process.argv.slice(2)
const [partner] = JSON.parse(readFileSync('data/credentials.json')).partners
const path = '${PATHS.PAYOUT}'
const body = '${BODY}'

const timestamp = Math.floor(Date.now() / 1000)
const nonce = randomUUID()
const digest = createHash('sha256').update(body).digest('hex')
const text = ['POST', path, timestamp, nonce, digest].join('\\n')
const signature = sign('sha256', Buffer.from(text), partner.privateKeyPem)

const response = await fetch(new URL(path, origin), {
  method: 'POST',
  body,
  headers: {
    'X-Idempotency-Key': key,
    'X-Partner-Id': partner.id,
    'X-Timestamp': timestamp,
    'X-Nonce': nonce,
    'X-Signature': signature.toString('base64'),
  },
})
console.log(response.status, await response.text())`

const block = (text: string | Buffer): string => `\`\`\`\n${text}\n\`\`\``

export const GUIDE = `Pay-ins, payouts and charges, against a sandbox provider. A 2xx means that the provider accepted. After a 5xx or no answer, retry with the same idempotency key.

## Credentials

At its first start, the service writes two funded partners to \`data/credentials.json\`, or under \`DATA_DIR\` if that is set. Each has an \`id\`, a \`privateKeyPem\` that signs requests to \`/v1/co/\`, and a \`secretKey\`, which \`/v1/charges\` takes as \`Authorization: Bearer sk_test_…\`.

## Signing a request

Join five lines with a line feed (\`\\n\`), and put none after the last:

1. The method, in capitals.
2. The path with its query, as it is sent.
3. \`X-Timestamp\`: Unix seconds, within ${TOLERANCE_SECONDS / 60} minutes of now.
4. \`X-Nonce\`: any text of up to 255 characters, new for each attempt.
5. The SHA-256 of the body's exact bytes, in lower-case hex. With no body, that of empty text.

Sign that with your private key: ECDSA on P-256 with SHA-256, in DER. Send it in base64 as \`X-Signature\`, with \`X-Partner-Id\`, \`X-Timestamp\` and \`X-Nonce\`. For example, this body:

${block(BODY)}

gives this text to sign:

${block(SIGNED)}

## A first payout

Save this as \`payout.mjs\`, in the folder where the service was started:

${block(PROGRAM)}

Run it with the service's address, and an idempotency key of your own:

${block('node payout.mjs http://127.0.0.1:3000 my-key-1')}

It prints 201 and the transaction. Run it again with the same key, and it prints 200 and the same transaction: nothing is paid twice.`
