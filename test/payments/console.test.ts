import { readFileSync } from 'node:fs'
import { join } from 'node:path'
import { describe, expect, test } from 'vitest'
import { PATHS } from '../../apps/payments/paths.js'
import { until } from '../../harness/processes.js'
import { has } from '../../harness/programs.js'
import { idle, open, search, shareBrowser, shownKeys } from '../support/console.js'
import { LONG } from '../support/long.js'
import { startDeployment } from '../support/payments.js'

const PHONES = { paid: '3001234567', unpaid: '3000000503', rejected: '3000000400', slow: '3000000504' }

describe.skipIf(!has('chromium'))('the payments API’s console, in Chromium', LONG, () => {
  shareBrowser()

  test('a payout that was paid and one that was not look different, in the list and on their pages', async () => {
    const api = await startDeployment()
    const send = (key) => api.send(PATHS.PAYOUT, key, { phoneNumber: PHONES[key], amount: 1000 })
    const [, unpaid] = await Promise.all(Object.keys(PHONES).map(send))
    await until('all have ended', async () => (await api.openKeys()).length === 0)
    const token = readFileSync(join(api.env.DATA_DIR, 'console-token'), 'utf8').trim()
    const page = await open(
      `${/Console +(http:\/\/[\d.:]+)/.exec(api.servers[0].process.output)[1]}/#token=${token}&state=all`,
    )
    const seen = {}
    for (const key of Object.keys(PHONES)) {
      const link = page.getByRole('link', { name: key, exact: true })
      const row = await page.locator('tr', { has: link }).locator('.happened .chips').innerText()
      await link.click()
      await page.locator('#meaning').waitFor()
      seen[key] = { row, page: await page.locator('main').innerText() }
      await page.keyboard.press('Escape')
    }
    const neverDone = expect.not.stringMatching(/The work is done|as executed|Step provider\s+done/)
    expect(seen).toEqual({
      paid: { row: 'completed', page: expect.stringContaining('The work is done') },
      unpaid: { row: expect.stringMatching(/^cancelled\s+Not paid/), page: neverDone },
      rejected: { row: 'released', page: neverDone },
      slow: { row: 'completed', page: expect.stringContaining('A call timed out') },
    })
    expect(seen.slow.page).not.toContain('threw')

    await page.getByLabel('State').selectOption('Unknown')
    await search(page, unpaid.json.data.id)
    await idle(page)
    expect(await shownKeys(page)).toEqual(['unpaid'])
  })
})
