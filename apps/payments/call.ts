// Sends one signed request as the first partner, since curl cannot sign.
import { PaymentsClient } from './client.js'
import { credentialsFile, readCredentials } from './credentials.js'
import { readSettings } from './settings.js'

try {
  const [method = '', path = '', ...rest] = process.argv.slice(2)
  const [key, body] = /^PUT$/i.test(method) ? [undefined, ...rest] : rest
  if (!/^(GET|POST|PUT|DELETE)$/i.test(method) || !/^\/v1\//.test(path))
    throw new Error("Usage: npm run -s call -- GET PATH | POST PATH KEY 'JSON' | PUT PATH 'JSON' | DELETE PATH")
  const settings = readSettings(process.env)
  const [partner] = readCredentials(credentialsFile(settings))
  if (!partner) throw new Error('The credentials file has no partner')
  const url = new URL(path, `http://127.0.0.1:${settings.PORT}`)
  const headers = new PaymentsClient(url.origin, partner).authHeaders(
    method.toUpperCase(),
    url.pathname + url.search,
    body,
  )
  if (key) headers[path.startsWith('/v1/co/') ? 'X-Idempotency-Key' : 'Idempotency-Key'] = key
  const response = await fetch(url, { method, headers, body: body ?? null }).catch(() => {
    throw new Error(`No answer from ${url.origin}. Is npm start running, with this PORT?`)
  })
  console.log(
    `${response.status}${response.headers.has('idempotent-replayed') ? ' (replayed)' : ''} ${await response.text()}`,
  )
} catch (error) {
  console.error((error as Error).message)
  process.exitCode = 1
}
