// The sandbox as a process of its own, for services that are started with PROVIDER_URL.
import { mkdirSync } from 'node:fs'
import { join } from 'node:path'
import { readSettings } from '../settings.js'
import { startSandbox } from './server.js'

const { DATA_DIR, PROVIDER_PORT, WEBHOOK_SECRET } = readSettings(process.env)
if (!WEBHOOK_SECRET) throw new Error('Set WEBHOOK_SECRET, here and for the payments API')
mkdirSync(DATA_DIR, { recursive: true, mode: 0o700 })
const { url } = await startSandbox({
  port: PROVIDER_PORT,
  book: join(DATA_DIR, 'provider.db'),
  webhookSecret: WEBHOOK_SECRET,
})
console.log(`Provider ${url}`)
